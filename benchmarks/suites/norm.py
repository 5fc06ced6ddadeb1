from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from benchmarks.bench import OURS, Bench, cost_of
from infini import ops

EPS = 1e-6


def torch_norm(x: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, EPS)


def torch_fused(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight.shape, weight, EPS), total


def our_fused(x: Tensor, weight: Tensor, residual: Tensor) -> None:
    ops.fused_add_rms_norm(x, residual, weight, EPS)


def check_norm(x: Tensor, weight: Tensor, out: Tensor) -> None:
    ops.rms_norm(x, weight, out)
    torch.testing.assert_close(out, torch_norm(x, weight, out))


def check_fused(x: Tensor, weight: Tensor, residual: Tensor) -> None:
    expected = torch_fused(x, weight, residual)
    our_fused(x, weight, residual)
    torch.testing.assert_close((x, residual), expected)


def compare(bench: Bench, tokens: int, width: int, dtype: torch.dtype) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        shapes = (tokens, width), (width,), (tokens, width)
        return tuple(bench.randn(*shape, dtype=dtype) for shape in shapes)

    case = f"{tokens}x{width} {str(dtype).removeprefix('torch.')}"
    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ops.rms_norm, "eager": torch_norm, **bench.compiled(torch_norm)}
    bench.compare(
        "rms_norm",
        case,
        make_inputs,
        contenders,
        check_norm,
        cost_of("rms_norm", "input", "weight", "out"),
    )
    contenders = {OURS: our_fused, "eager": torch_fused, **bench.compiled(torch_fused)}
    bench.compare(
        "fused_add_rms_norm",
        case,
        make_inputs,
        contenders,
        check_fused,
        cost_of("fused_add_rms_norm", "input", "weight", "residual"),
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for dtype in (torch.float32, torch.bfloat16):
            for tokens in (1, 2048):
                compare(bench, tokens, 4096, dtype)
        return
    llama = (1, 4096), (64, 4096), (8192, 4096)
    other_models = (65536, 576), (32768, 896), (8192, 3584), (8192, 5120)
    heads = (65536, 128), (262144, 128)
    for tokens, width in (*llama, *other_models, *heads):
        compare(bench, tokens, width, torch.bfloat16)
