"""`causal_conv1d` as in Qwen3.5: 8192 channels, a width of 4 and SiLU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops

CHANNELS, WIDTH = 8192, 4


def ours(x: Tensor, weight: Tensor, offsets: Tensor | None, state: Tensor, out: Tensor) -> None:
    ops.causal_conv1d(x, weight, None, offsets, None, None, None, state, out)


def with_conv1d(x: Tensor, weight: Tensor, _: Tensor | None, state: Tensor, out: Tensor) -> Tensor:
    """As `transformers` does it."""
    z = torch.cat([state, x.view(len(state), -1, CHANNELS).mT], -1)
    state.copy_(z[..., 1 - WIDTH :])
    return silu(conv1d(z, weight[:, None], groups=CHANNELS)).mT


def with_shifts(x: Tensor, weight: Tensor, _: Tensor | None, state: Tensor, out: Tensor) -> Tensor:
    """The form that `torch.compile` can fuse."""
    z = torch.cat([state.mT, x.view(len(state), -1, CHANNELS)], 1)
    length = len(x) // len(state)
    terms = [z[:, i : i + length].float() * weight[:, i].float() for i in range(WIDTH)]
    state.mT.copy_(z[:, length:])
    return silu(sum(terms[1:], terms[0])).to(x.dtype)


def check(x: Tensor, weight: Tensor, offsets: Tensor | None, state: Tensor, out: Tensor) -> None:
    expected_state = state.clone()
    expected = with_shifts(x, weight, offsets, expected_state, out).view_as(out)
    ours(x, weight, offsets, state, out)
    torch.testing.assert_close((out, state), (expected, expected_state))


def compare(bench: Bench, batch: int, length: int, dtype: torch.dtype = torch.bfloat16) -> None:
    def make_inputs() -> tuple[Tensor | None, ...]:
        x = bench.randn(batch * length, CHANNELS, dtype=dtype)
        offsets = torch.arange(batch + 1, device=bench.device).int() * length
        state = bench.randn(batch, WIDTH - 1, CHANNELS, dtype=dtype).mT
        weight = bench.randn(CHANNELS, WIDTH, dtype=dtype)
        return x, weight, offsets if length > 1 else None, state, torch.empty_like(x)

    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ours, "eager": with_conv1d, **bench.compiled(with_shifts)}
    if bench.device == "cpu":
        contenders["shifts"] = with_shifts
    bench.compare(
        "causal_conv1d",
        f"{batch}x{length} {dtype_name(dtype)}",
        make_inputs,
        contenders,
        check,
        cost_of("causal_conv1d", "x", "weight", "cu_seqlens", "conv_state", "out"),
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for dtype in (torch.float32, torch.bfloat16):
            for length in (1, 512):
                compare(bench, 1, length, dtype)
        return
    for batch, length in (1, 1), (64, 1), (256, 1), (1, 512), (1, 8192), (8, 1024):
        compare(bench, batch, length)
