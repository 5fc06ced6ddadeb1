"""`act_and_mul`, `gelu_and_mul` and `act_and_mul_quant`."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.elementwise.gated import assert_gated
from infini.ops._records.product.packed import GATES
from tests.support import FLOATS, LAYOUTS, assert_close, cases, smoke
from tests.support.quantized import FP8, FUSED_MODES, assert_is_scaled_quant_of, outputs, uneven

# The shapes are those of `out`.
CASES = [
    smoke((5, 1152), "contiguous"),
    *(((2, 3, 136), layout) for layout in LAYOUTS),
    *(((3, width), "contiguous") for width in (1, 7, 8, 129)),
    ((0, 256), "contiguous"),
    ((3, 0), "contiguous"),
]
# Around what a GPU's warp holds in registers, its block, and a cluster of blocks.
WIDE = [(2, width) for width in (248, 256, 264, 8192, 8200, 16384, 16392, 32776, 65536, 65544)]


def rows_for(shape, dtype):
    return uneven((*shape[:-1], 2 * shape[-1]), dtype)


def check(target, x, gate, layout="contiguous"):
    out = target.output((*x.shape[:-1], x.shape[-1] // 2), x.dtype, layout)
    target.run(ops.act_and_mul, target.input(x, layout), *gate, out)
    assert_gated(out, x, *gate)
    return out


def check_fused(target, x, gate, mode, dtype, layout="contiguous", **options):
    input = target.input(x, layout)
    between = target.output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)
    target.run(ops.act_and_mul, input, *gate, between)
    fused = outputs(target, between.shape, mode, dtype, layout)
    named_gate = {"activation": gate[0], "activation_params": gate[1]}
    target.run(ops.act_and_mul_quant, input, **named_gate, **fused, **options)
    assert_is_scaled_quant_of(target, between, fused, **options)


@cases("dtype", FLOATS)
@cases("activation, parameters", GATES)
def test_each_activation(target, activation, parameters, dtype):
    check(target, rows_for((5, 136), dtype), (activation, parameters))


@cases("activation", ["gelu", "swigluoai"])
@cases("shape, layout", CASES)
def test_each_layout(target, shape, layout, activation):
    check(target, rows_for(shape, torch.bfloat16), (activation, []), layout)


@pytest.mark.one_width
@cases("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_gate_value(target, dtype):
    gate = torch.arange(-(2**15), 2**15).short().view(dtype).view(64, 1024)
    check(target, torch.cat([gate, torch.ones_like(gate)], -1), ("gelu", []))


@cases("dtype", FLOATS)
def test_clamps_by_hand(target, dtype):
    pairs = [100, 100, 100, -100, math.nan, 1, 1, math.nan] * 2
    out = check(target, torch.tensor(pairs, dtype=dtype), ("swigluoai", []))
    top = 7 / (1 + math.exp(-1.702 * 7))
    assert_close(out, [top * 8, top * -6, math.nan, math.nan] * 2)


@cases("options, activation", [((), "gelu"), (("none",), "gelu"), (("tanh",), "gelu_tanh")])
def test_gelu_and_mul(target, options, activation):
    x, out = rows_for((3, 72), torch.float32), target.output((3, 72), torch.float32)
    target.run(ops.gelu_and_mul, target.input(x), *options, out)
    assert_gated(out, x, activation)


@cases("mode, dtype", FUSED_MODES)
@cases("shape, layout", CASES)
def test_fused(target, shape, layout, mode, dtype):
    check_fused(target, rows_for(shape, torch.bfloat16), ("silu", []), mode, dtype, layout)


@cases("activation, mode", [("silu", "token"), ("swigluoai", "token"), ("swigluoai", "group")])
@cases("shape", [*WIDE, (300, 264), (2, 3, 7)])
def test_fused_in_every_size(target, shape, activation, mode):
    check_fused(target, rows_for(shape, torch.float16), (activation, []), mode, FP8)


@cases("activation, mode", [("silu", "token"), ("swigluoai", "group")])
@cases("width", [1032, 14336])
def test_fused_on_more_vectors_than_a_gpu_has_threads(target, width, activation, mode):
    elements = 2_400_000 if target.counts_as == "cuda" else 100_000
    x = rows_for((elements // width, width), torch.bfloat16)
    check_fused(target, x, (activation, []), mode, FP8)


@cases("input_dtype", FLOATS)
@cases("activation, parameters", GATES)
def test_fused_with_each_activation_and_option(target, activation, parameters, input_dtype):
    x = rows_for((3, 384), input_dtype)
    x[0, :3] = torch.tensor([math.inf, math.nan, 6e4])
    options = {"scale_ub": target.input([40.0]), "use_ue8m0": True}
    check_fused(target, x, (activation, parameters), "group", FP8, **options)


@pytest.mark.one_width
@cases("layout", ["contiguous", "offset"])
@cases("activation, parameters", GATES[:4])
def test_fused_on_every_fp16_gate_value(target, activation, parameters, layout):
    gate = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(64, 1024)
    x = torch.cat([gate, torch.randn(gate.shape).half()], -1)
    check_fused(target, x, (activation, parameters), "group", torch.int8, layout)


@cases(
    "name, change, error, pattern",
    [
        ("act_and_mul", {"activation": "relu"}, ValueError, 'activation must be .*got "relu"'),
        ("act_and_mul", {"activation": "silu_clamp"}, ValueError, "activation_params .*1 to 3"),
        ("act_and_mul", {"input": torch.ones(2, 7)}, ValueError, r"input .*even.*\[2, 7\]"),
        ("act_and_mul", {"out": torch.ones(2, 4).half()}, TypeError, "out .*got float16"),
        ("gelu_and_mul", {"approximate": "erf"}, ValueError, "approximate must be .*got 'erf'"),
        ("act_and_mul_quant", {"activation_params": [1]}, ValueError, "activation_params .*0 to 0"),
        ("act_and_mul_quant", {"out": torch.ones(2, 8).char()}, ValueError, r"out .*\[2, 4\]"),
        ("act_and_mul_quant", {"out": torch.ones(2, 4)}, TypeError, "out .*got float32"),
        ("act_and_mul_quant", {"scale_out": torch.ones(1)}, ValueError, r"scale_out .*got \[1\]"),
    ],
)
def test_errors(target, name, change, error, pattern):
    values = {"input": torch.ones(2, 8), "out": torch.ones(2, 4)}
    if name != "gelu_and_mul":
        values["activation"] = "silu"
    if name == "act_and_mul_quant":
        values |= {"out": torch.ones(2, 4).char(), "scale_out": torch.ones(2, 1)}
    arguments = {
        key: target.inout(value) if isinstance(value, torch.Tensor) else value
        for key, value in (values | change).items()
    }
    target.refuses(error, f"{name}: {pattern}", getattr(ops, name), **arguments)
