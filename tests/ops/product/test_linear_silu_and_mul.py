"""`linear_silu_and_mul`, against float64 and against the two operators that it fuses."""

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke

# The shape of the input, and N.
CASES = [
    smoke((1, 576), 1536, "contiguous"),
    *(((m, 192), 100, "contiguous") for m in (8, 9, 16, 17, 33, 64, 65)),
    *(((3, k), n, "contiguous") for n, k in ((1, 64), (7, 72), (33, 31), (9001, 64), (40, 8192))),
    *(((2, 3, 128), 24, layout) for layout in LAYOUTS),
    ((130, 200), 40, "contiguous"),
    ((64,), 16, "contiguous"),
    ((0, 8), 4, "contiguous"),
    ((2, 8), 0, "contiguous"),
    ((2, 0), 4, "contiguous"),
]


def eighths(*shape, dtype):
    """Sums of their products are exact in fp32, so the rounded product has one right value."""
    return (torch.randint(-4, 5, shape) / 8).to(dtype)


@cases("dtype", FLOATS)
@cases("shape, n, layout", CASES)
def test_linear_silu_and_mul(target, shape, n, layout, dtype):
    input = target.input(eighths(*shape, dtype=dtype), layout)
    weight = target.input(eighths(2 * n, shape[-1], dtype=dtype), layout)
    bias = target.input(eighths(2 * n, dtype=dtype), layout) if sum(shape) % 3 else None
    out = target.output((*shape[:-1], n), dtype, layout)
    target.run(ops.linear_silu_and_mul, input, weight, bias, out)

    product = input.cpu().double() @ weight.cpu().double().T + (0 if bias is None else bias.cpu())
    product = product.to(dtype).double()
    assert_close(out, torch.nn.functional.silu(product[..., :n]) * product[..., n:])

    between, unfused = target.output(product.shape, dtype), target.output(out.shape, dtype)
    target.run(ops.linear, input, weight, bias, between)
    target.run(ops.silu_and_mul, between, unfused)
    assert_close(out, unfused.double())


@pytest.mark.smoke
def test_the_product_is_rounded_before_the_activation(target):
    """The up projection is 65536, which fp16 cannot hold; times `silu(-64)` it would be about 0."""
    input = torch.full((1, 64), 32, dtype=torch.float16)
    weight = torch.tensor([[-1 / 32], [32]], dtype=torch.float16).expand(2, 64)
    out = target.output((1, 1), torch.float16)
    target.run(ops.linear_silu_and_mul, target.input(input), target.input(weight), None, out)
    assert out.item() == -torch.inf


def test_a_workspace_too_short_for_one_slice_is_refused_before_another_writes(target):
    """Hopper fuses the gate of the first slice, which is aligned, and not that of the second."""
    if target.platform == "cpu":
        pytest.skip("the CPU takes no workspace")
    slices = target.input(eighths(2, 3 * 131 * 64 + 1, dtype=torch.bfloat16))
    input = slices[:, :-1].unflatten(1, (3, 131, 64))[:, :, :130]
    weight = target.input(eighths(256, 64, dtype=torch.bfloat16))
    arguments = input, weight, None, target.output((2, 3, 130, 128), torch.bfloat16)
    short = target.output([100_000], torch.uint8)
    pattern = "workspace must have at least"
    target.refuses(ops.ArgumentError, pattern, ops.linear_silu_and_mul, *arguments, workspace=short)


@cases(
    "change, error, pattern",
    [
        ({"weight": torch.ones(5, 8)}, ValueError, r"weight .* \[2 \* N, 8\].*got \[5, 8\]"),
        ({"weight": torch.ones(6, 7)}, ValueError, r"weight .* \[2 \* N, 8\].*got \[6, 7\]"),
        ({"weight": torch.ones(8)}, ValueError, r"weight .* \[2 \* N, 8\].*got \[8\]"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \[6\].*got \[3\]"),
        ({"out": torch.ones(2, 6)}, ValueError, r"out must have shape \[2, 3\].*got \[2, 6\]"),
        ({"bias": torch.ones(6).half()}, TypeError, "bias must have dtype float32.*float16"),
        ({"input": torch.ones(2, 8).int()}, TypeError, "input must have dtype.*got int32"),
    ],
)
def test_errors(target, change, error, pattern):
    shapes = {"input": (2, 8), "weight": (6, 8), "bias": (6,), "out": (2, 3)}
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()} | change
    arguments = {name: target.inout(x) for name, x in tensors.items()}
    target.refuses(error, f"linear_silu_and_mul: {pattern}", ops.linear_silu_and_mul, **arguments)
