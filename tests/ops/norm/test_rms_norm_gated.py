import math

import pytest
import torch

from infini import ops
from infini.ops._records.norm.rms_norm import assert_gated_norm
from tests.support import FLOATS, assert_close, cases
from tests.support.norms import FORM_CASES, assert_rows_are_independent

ACTIVATIONS = ["silu", "sigmoid"]


def random_inputs(shape, dtype):
    return [(3 * torch.randn(size)).to(dtype) for size in (shape, shape, shape[-1:])]


def check(target, x, gate, weight, activation="silu", layout="contiguous"):
    inputs = [None if t is None else target.input(t, layout) for t in (x, gate, weight)]
    out = target.output(x.shape, x.dtype, layout)
    target.run(ops.rms_norm_gated, *inputs, 1e-2, activation, out)
    assert_gated_norm(out, x, gate, weight, 1e-2, activation)


@cases("shape, layout, dtype", FORM_CASES)
def test_rms_norm_gated(target, shape, layout, dtype):
    check(target, *random_inputs(shape, dtype), layout=layout)


@cases("weight_dtype", [None, *FLOATS, torch.float64])
@cases("width, layout", [(128, "contiguous"), (67, "strided"), (16392, "padded")])
def test_a_sigmoid_gate_with_a_weight_of_any_dtype(target, width, layout, weight_dtype):
    x, gate, _ = random_inputs((2, width), torch.bfloat16)
    check(target, x, gate, weight_dtype and torch.randn(width).to(weight_dtype), "sigmoid", layout)


@cases("dtype", FLOATS)
@cases("activation", ACTIVATIONS)
def test_extreme_gates(target, activation, dtype):
    gate = torch.tensor([math.nan, math.inf, -math.inf, 0, 6e4, -6e4, 20, -20], dtype=dtype)
    check(target, torch.full_like(gate, 2), gate, None, activation)


def test_the_gate_comes_after_the_norm_and_the_result_is_rounded_once(target):
    # The norm gives 1 + 3/1024, which bf16 would round to 1. The gate is 192.
    x, gate = (target.inout(torch.full((8,), v, dtype=torch.bfloat16)) for v in (2, 192))
    target.run(ops.rms_norm_gated, x, gate, target.input([1 + 3 / 1024] * 8), 0.0, x)
    assert x.tolist() == [193] * 8


@cases("width", [128, 16392])
@cases("changed", ["input", "gate"])
def test_out_may_be_either_input(target, changed, width):
    x, gate, weight = random_inputs((2, width), torch.float16)
    rows = {"input": target.inout(x), "gate": target.inout(gate)}
    target.run(ops.rms_norm_gated, *rows.values(), target.input(weight), 1e-6, rows[changed])
    assert_gated_norm(rows[changed], x, gate, weight, 1e-6, "silu")


@cases("step", [1, 2])
def test_a_gate_that_is_sliced_from_a_projection(target, step):
    x, _, weight = random_inputs((5, 3, 128), torch.bfloat16)
    gate = target.input(torch.randn(5, 7, 128 * step).bfloat16())[:, 4:, ::step]
    out = target.output(x.shape, x.dtype)
    target.run(ops.rms_norm_gated, target.input(x), gate, target.input(weight), 1e-6, out)
    assert_gated_norm(out, x, gate, weight, 1e-6, "silu")


def test_against_qwen3_5(target):
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    x, gate, weight = random_inputs((5, 128), torch.float32)
    module = modeling.Qwen3_5RMSNormGated(128, eps=0.5).requires_grad_(False)
    module.weight.copy_(weight)
    out = target.output(x.shape, x.dtype)
    target.run(ops.rms_norm_gated, *map(target.input, (x, gate, weight)), 0.5, out)
    assert_close(out, module(x, gate), terms=128)


@cases("width", [128, 768])
def test_a_row_does_not_depend_on_the_batch(target, width):
    assert_rows_are_independent(
        target, width, lambda x, out: target.run(ops.rms_norm_gated, x, x, None, 1e-6, out)
    )


@cases(
    "change, error, pattern",
    [
        ({"gate": torch.ones(8)}, ValueError, r"gate must have shape \[2, 8\].*got \[8\]"),
        ({"gate": torch.ones(2, 8).half()}, TypeError, "gate must have dtype float32.*float16"),
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape \[8\].*got \[7\]"),
        ({"activation": "gelu"}, ValueError, 'activation must be "silu" or "sigmoid", got "gelu"'),
        ({"out": torch.ones(3, 8)}, ValueError, r"out must have shape \[2, 8\].*got \[3, 8\]"),
    ],
)
def test_errors(target, change, error, pattern):
    values = {name: torch.ones(2, 8) for name in ("input", "gate", "out")} | change
    arguments = {name: target.inout(x) if torch.is_tensor(x) else x for name, x in values.items()}
    target.refuses(error, f"rms_norm_gated: {pattern}", ops.rms_norm_gated, eps=0.0, **arguments)
