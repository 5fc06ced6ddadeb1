import math

import pytest
import torch

from infini import ops
from infini.ops._records.norm.layer_norm import assert_layer_norm
from tests.support import FLOATS, assert_close, assert_same_bits, cases
from tests.support.norms import FORM_CASES, assert_rows_are_independent

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def check(target, x, weight=None, bias=None, layout="contiguous", eps=1e-2):
    inputs = [None if t is None else target.input(t, layout) for t in (x, weight, bias)]
    out = target.output(x.shape, x.dtype, layout)
    target.run(ops.layer_norm, *inputs, eps, out)
    assert_layer_norm(out, x, weight, bias, eps)


@cases("shape, layout, dtype", FORM_CASES)
def test_layer_norm(target, shape, layout, dtype):
    # A row is summed again if its mean exceeds its spread.
    x = torch.randn(shape) + torch.randn(*shape[:-1], 1) * 2
    check(target, x.to(dtype), *torch.randn(2, shape[-1]).to(dtype), layout)


@cases("width, layout", [(72, "contiguous"), (67, "strided"), (16392, "padded")])
@cases(
    "dtypes",
    [
        (BF16, None, None),
        (BF16, BF16, None),
        (F16, None, F16),
        (BF16, None, F32),
        (F16, F32, F32),
        (BF16, BF16, F32),
        (BF16, F32, BF16),
        (F32, F16, BF16),
        (F16, F64, F16),
        (F32, F32, F64),
    ],
)
def test_each_parameter_is_optional_and_of_any_dtype(target, dtypes, width, layout):
    parameters = [dtype and torch.randn(width).to(dtype) for dtype in dtypes[1:]]
    check(target, torch.randn(2, width).to(dtypes[0]), *parameters, layout)


@cases("strided", ["input", "weight", "bias", "out"])
def test_each_tensor_has_its_own_strides(target, strided):
    x, (weight, bias) = torch.randn(3, 64), torch.randn(2, 64)
    tensors = {
        name: target.inout(value, "strided" if name == strided else "contiguous")
        for name, value in {"input": x, "weight": weight, "bias": bias, "out": x}.items()
    }
    target.run(ops.layer_norm, **tensors)
    assert_layer_norm(tensors["out"], x, weight, bias, 1e-5)


@cases("width", [7, 768, 20000])
@cases(
    "dtype, mean, spread",
    [(F32, 1e3, 1), (F32, -1e6, 1), (F32, 1e20, 1e15), (F16, 1e3, 1), (BF16, 200, 1)],
)
def test_a_mean_that_is_large_beside_the_spread(target, dtype, mean, spread, width):
    check(target, (mean + spread * torch.randn(3, width)).to(dtype), eps=1e-5)


@cases("width", [768, 2**16])
def test_an_outlier_in_the_first_place(target, width):
    x = torch.randn(2, width)
    x[:, 0] = 5000
    check(target, x)


@cases("dtype", FLOATS)
def test_a_constant_row_gives_the_bias(target, dtype):
    x, bias = target.inout(torch.full((2, 776), 1234.567).to(dtype)), 1 + torch.rand(776).to(dtype)
    target.run(ops.layer_norm, x, None, target.input(bias), x)
    assert_same_bits(x, bias.expand(2, -1))


def test_eps_defaults_to_1e_5_and_the_variance_is_not_corrected(target):
    x = target.inout([1e-3, 3e-3])
    target.run(ops.layer_norm, x, None, None, x)
    assert_close(x, [-(11**-0.5), 11**-0.5])


@cases("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_makes_only_its_row_nan(target, value):
    x = target.inout([[1.0, 2, value, 3], [1, 3, 1, 3]])
    target.run(ops.layer_norm, x, None, None, 0.0, x)
    assert_close(x, [[math.nan] * 4, [-1, 1, -1, 1]])


@cases("width", [128, 768, 1280])
def test_a_row_does_not_depend_on_the_batch(target, width):
    weight, bias = (target.input(row) for row in torch.randn(2, width))
    assert_rows_are_independent(
        target, width, lambda x, out: target.run(ops.layer_norm, x, weight, bias, out)
    )


@cases("parameter_dtype", [BF16, F32, None])
@cases("width", [1032, 2880])
def test_many_rows_which_a_gpu_gives_half_as_many_threads(target, width, parameter_dtype):
    # Past 64 KiB for each multiprocessor.
    rows = (5_000_000 if target.counts_as == "cuda" else 140_000) // width
    x = target.input((torch.randn(rows, width) + torch.randn(rows, 1) / 2).bfloat16())
    parameters = [
        parameter_dtype and target.input(row.to(parameter_dtype)) for row in torch.randn(2, width)
    ]
    whole, last = target.output(x.shape, BF16), target.output((20, width), BF16)
    target.run(ops.layer_norm, x, *parameters, whole)
    target.run(ops.layer_norm, x[-20:], *parameters, last)
    assert_layer_norm(whole, x, *parameters, 1e-5)
    assert_same_bits(whole[-20:], last)


@cases("dtype, width", [(F32, 1040), (BF16, 2080), (F32, 1032)])
def test_an_output_that_a_cpu_writes_past_its_caches(target, dtype, width):
    # From 8 MiB, if the rows are whole lines.
    if target.counts_as != "cpu":
        pytest.skip("GPUs have no such path")
    x, weight, bias = (target.input(torch.randn(width).to(dtype)) for _ in range(3))
    out = torch.empty(2048, width, dtype=dtype)
    target.run(ops.layer_norm, x.expand_as(out), weight, bias, out)
    assert_layer_norm(out[0], x, weight, bias, 1e-5)
    assert torch.equal(out, out[0].expand_as(out))


@cases(
    "change, error, pattern",
    [
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape \[8\].*got \[7\]"),
        ({"bias": torch.ones(1, 8)}, ValueError, r"bias must have shape \[8\].*got \[1, 8\]"),
        ({"bias": torch.ones(8).int()}, TypeError, "bias must have dtype.*got int32"),
        ({"out": torch.ones(2, 8).half()}, TypeError, "out must have dtype float32.*got float16"),
        ({"input": torch.tensor(1.0)}, ValueError, "input must have rank 1 or more"),
    ],
)
def test_errors(target, change, error, pattern):
    tensors = {"input": torch.ones(2, 8), "bias": torch.ones(8), "out": torch.zeros(2, 8)}
    arguments = {name: target.inout(x) for name, x in (tensors | change).items()}
    target.refuses(error, f"layer_norm: {pattern}", ops.layer_norm, **arguments)
