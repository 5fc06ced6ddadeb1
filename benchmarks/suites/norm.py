from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm, silu

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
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

    case = f"{tokens}x{width} {dtype_name(dtype)}"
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


def compare_form(
    bench: Bench,
    name: str,
    case: str,
    shapes: dict[str, tuple[int, ...]],
    dtype: torch.dtype,
    formula: Callable[..., Tensor],
    *options: float,
) -> None:
    """`shapes` names the operator's input tensors, which `options` and the output follow."""

    def make_inputs() -> tuple[Tensor, ...]:
        every = *shapes.values(), shapes["input"]
        return tuple(bench.randn(*shape, dtype=dtype) for shape in every)

    operator = getattr(ops, name)

    def ours(*tensors: Tensor) -> None:
        operator(*tensors[:-1], *options, tensors[-1])

    def check(*tensors: Tensor) -> None:
        ours(*tensors)
        torch.testing.assert_close(tensors[-1], formula(*(x.float() for x in tensors)).to(dtype))

    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ours, "eager": formula, **bench.compiled(formula)}
    case = f"{case} {dtype_name(dtype)}"
    bench.compare(name, case, make_inputs, contenders, check, cost_of(name, *shapes, "out"))


def compare_layer_norm(bench: Bench, tokens: int, width: int, dtype: torch.dtype) -> None:
    def formula(x: Tensor, weight: Tensor, bias: Tensor, _: Tensor) -> Tensor:
        return layer_norm(x, weight.shape, weight, bias)

    shapes = {"input": (tokens, width), "weight": (width,), "bias": (width,)}
    compare_form(bench, "layer_norm", f"{tokens}x{width}", shapes, dtype, formula)


def compare_gated(bench: Bench, tokens: int, heads: int, width: int, dtype: torch.dtype) -> None:
    def formula(x: Tensor, gate: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight, EPS) * silu(gate)

    shapes = {"input": (tokens, heads, width), "gate": (tokens, heads, width), "weight": (width,)}
    compare_form(bench, "rms_norm_gated", f"{tokens}x{heads}x{width}", shapes, dtype, formula, EPS)


def compare_gemma(bench: Bench, tokens: int, width: int, dtype: torch.dtype) -> None:
    def formula(x: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        return rms_norm(x.float(), weight.shape, weight.float() + 1, EPS).to(x.dtype)

    shapes = {"input": (tokens, width), "weight": (width,)}
    compare_form(bench, "rms_norm", f"{tokens}x{width} weight_bias", shapes, dtype, formula, EPS, 1)


def compare_forms(bench: Bench, tokens: int, dtype: torch.dtype) -> None:
    for width in (768, 1280, 2880, 4096):
        compare_layer_norm(bench, tokens, width, dtype)
    for heads, width in ((32, 128), (1, 2880)):
        compare_gated(bench, tokens, heads, width, dtype)
    compare_gemma(bench, tokens, 2880, dtype)


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for dtype in (torch.float32, torch.bfloat16):
            for tokens in (1, 2048):
                compare(bench, tokens, 4096, dtype)
                compare_forms(bench, tokens, dtype)
        return
    llama = (1, 4096), (64, 4096), (8192, 4096)
    other_models = (65536, 576), (32768, 896), (8192, 3584), (8192, 5120)
    heads = (65536, 128), (262144, 128)
    for tokens, width in (*llama, *other_models, *heads):
        compare(bench, tokens, width, torch.bfloat16)
    for tokens in (1, 64, 8192):
        compare_forms(bench, tokens, torch.bfloat16)
