from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops

SCALE = 1.25


def torch_scaled(x: Tensor, _: Tensor) -> Tensor:
    return (x.float() * SCALE).softmax(-1).to(x.dtype)


def torch_causal(x: Tensor, _: Tensor) -> Tensor:
    queries, keys = x.shape[-2:]
    hidden = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    return x.masked_fill(hidden, -torch.inf).softmax(-1)


def our_scaled(x: Tensor, out: Tensor) -> None:
    ops.scaled_softmax_infinilm(x, SCALE, out)


def compare(
    bench: Bench, operator: str, shape: tuple[int, ...], dtype: torch.dtype, dim: int = -1
) -> None:
    def our_plain(x: Tensor, out: Tensor) -> None:
        ops.softmax(x, dim, None, out)

    def torch_plain(x: Tensor, out: Tensor) -> Tensor:
        return torch.softmax(x, dim)

    forms: dict[str, tuple[Callable[..., object], Callable[..., Tensor]]] = {
        "softmax": (our_plain, torch_plain),
        "scaled_softmax": (our_scaled, torch_scaled),
        "causal_softmax": (ops.causal_softmax_infinilm, torch_causal),
    }
    ours, peer = forms[operator]

    def check(x: Tensor, out: Tensor) -> None:
        ours(x, out)
        torch.testing.assert_close(
            out, peer(x, out), atol=0, rtol=max(torch.finfo(dtype).eps, 1e-4)
        )

    case = f"{'x'.join(map(str, shape))} {dtype_name(dtype)}"
    bench.compare(
        operator,
        case if dim == -1 else f"{case} dim={dim}",
        lambda: (bench.randn(*shape, dtype=dtype), bench.randn(*shape, dtype=dtype)),
        {OURS: ours, "eager": peer, **bench.compiled(peer)},
        check,
        cost_of("softmax", "input", "out"),
    )


def compare_argmax(bench: Bench, batch: int, dtype: torch.dtype) -> None:
    def ours(x: Tensor, out: Tensor) -> None:
        ops.argmax(x, -1, False, out)

    def check(x: Tensor, out: Tensor) -> None:
        ours(x, out)
        assert torch.equal(out, x.argmax(-1))

    def make_inputs() -> tuple[Tensor, ...]:
        out = torch.empty(batch, dtype=torch.int64, device=bench.device)
        return bench.randn(batch, 128256, dtype=dtype), out

    bench.compare(
        "argmax",
        f"{batch}x128256 {dtype_name(dtype)}",
        make_inputs,
        {OURS: ours, "eager": lambda x, out: torch.argmax(x, -1, out=out)},
        check,
        cost_of("argmax", "input", "out"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    on_cpu = bench.device == "cpu"
    for batch in (1, 64) if on_cpu else (1, 64, 256):
        compare(bench, "scaled_softmax", (batch, 128256), torch.float32)
        compare_argmax(bench, batch, torch.float32)
    compare(bench, "scaled_softmax", (64, 50257), torch.float32)
    compare(bench, "scaled_softmax", (64, 151936), torch.bfloat16)
    for dtype in (torch.float32, torch.bfloat16):
        for tokens in (1, 2048) if on_cpu else (1, 64, 8192):
            compare(bench, "softmax", (tokens, 4096), dtype)
    for width in (128, 576):
        compare(bench, "softmax", (65536, width), torch.bfloat16)
    compare(bench, "softmax", (32, 256, 1024), torch.float32, dim=1)
    for keys in (1024, 1501):
        compare(bench, "causal_softmax", (8 if on_cpu else 32, 1024, keys), torch.bfloat16)
