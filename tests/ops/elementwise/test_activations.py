"""`relu`, `silu`, `sigmoid`, `gelu`, the gated `silu_and_mul`, and their forwards."""

import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke


def silu(x):
    return x * x.sigmoid()


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


# The operator, its options, its formula, and the size of what cancels in that formula.
FUNCTIONS = [
    ("relu", (), torch.relu, 0),
    ("silu", (), silu, 0),
    ("sigmoid", (), torch.sigmoid, 0),
    ("gelu", ("none",), gelu, 1),
    ("gelu", ("tanh",), gelu_tanh, 1),
]
FORWARDS = [
    ("relu_infinilm", (), torch.relu, 0),
    ("sigmoid_infinilm", (), torch.sigmoid, 0),
    ("gelu_infinilm", ("none",), gelu, 1),
    ("gelutanh_infinilm", (), gelu_tanh, 1),
]


def check(target, function, values, layout="contiguous"):
    name, options, formula, scale = function
    out = target.output(values.shape, values.dtype, layout)
    target.run(getattr(ops, name), target.input(values, layout), *options, out)
    # What cancels is held in at least fp32, however narrow the dtype.
    scale *= min(1, torch.finfo(torch.float32).eps / torch.finfo(values.dtype).eps * 8)
    assert_close(out, formula(values.double()), scale=scale)


def function_id(function):
    return "-".join([function[0], *function[1]])


@cases("dtype", [*FLOATS, torch.float64])
@cases("shape, layout", [smoke((8, 512), "contiguous"), ((5, 67), "strided")])
@pytest.mark.parametrize("function", FUNCTIONS, ids=function_id)
def test_activation(target, function, shape, layout, dtype):
    check(target, function, torch.linspace(-12, 12, math.prod(shape)).view(shape).to(dtype), layout)


@cases("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=function_id)
def test_extreme_values(target, function, dtype):
    values = [math.nan, math.inf, -math.inf, 0, 6e4, -6e4, 1000, -1000]
    check(target, function, torch.tensor(values, dtype=dtype))


@pytest.mark.smoke
@pytest.mark.parametrize("function", FORWARDS, ids=function_id)
def test_forward(target, function):
    check(target, function, torch.randn(3, 20))


@cases("dtype", [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint64])
def test_relu_of_integers_in_place(target, dtype):
    values = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 7] * 8
    x = target.inout(torch.tensor(values, dtype=dtype))
    target.run(ops.relu, x, x)
    assert x.cpu().tolist() == [max(value, 0) for value in values]


@cases("dtype", FLOATS)
@cases(
    "shape, layout",
    [
        smoke((4, 1536), "contiguous"),
        *(((3, 2, 40), layout) for layout in LAYOUTS),
        *(((3, width), "contiguous") for width in (1, 7, 3420)),
        ((24,), "contiguous"),
        ((0, 8), "contiguous"),
        ((4, 0), "contiguous"),
    ],
)
def test_silu_and_mul(target, shape, layout, dtype):
    gate, up = (3 * torch.randn(2, *shape)).to(dtype)
    out = target.output(shape, dtype, layout)
    target.run(ops.silu_and_mul, target.input(torch.cat([gate, up], -1), layout), out)
    assert_close(out, silu(gate.double()) * up.double())


@pytest.mark.smoke
def test_gated_forwards(target):
    values = torch.randn(5, 48)
    expected = silu(values[:, :24].double()) * values[:, 24:].double()
    input, out = target.inout(values), target.output((5, 24), torch.float32)
    target.run(ops.silu_and_mul_infinilm, input, out)
    assert_close(out, expected)
    gate, up = input.chunk(2, -1)
    with pytest.warns(DeprecationWarning, match="silu_and_mul"):
        target.run(ops.swiglu, up, gate, up)
    assert_close(up, expected)


@cases(
    "name, input, options, out, error, pattern",
    [
        ("relu", torch.ones(4), (), torch.ones(5), ValueError, r"out must have shape \[4\]"),
        ("relu", torch.ones(4).bool(), (), torch.ones(4).bool(), TypeError, "input .*got bool"),
        ("silu", torch.ones(4).int(), (), torch.ones(4).int(), TypeError, "input .*got int32"),
        ("sigmoid", torch.ones(4), (), torch.ones(4).half(), TypeError, "out .*got float16"),
        ("gelu", torch.ones(4), ("erf",), torch.ones(4), ValueError, "approximate .*got 'erf'"),
        (
            "silu_and_mul",
            torch.ones(2, 7),
            (),
            torch.ones(2, 3),
            ValueError,
            r"input .*even.*\[2, 7\]",
        ),
        ("silu_and_mul", torch.ones(2, 8), (), torch.ones(2, 8), ValueError, r"out .*\[2, 4\]"),
        ("silu_and_mul", torch.ones(2), (), torch.ones(1).half(), TypeError, "out .*got float16"),
    ],
)
def test_errors(target, name, input, options, out, error, pattern):
    arguments = target.input(input), *options, target.inout(out)
    target.refuses(error, f"{name}: {pattern}", getattr(ops, name), *arguments)
