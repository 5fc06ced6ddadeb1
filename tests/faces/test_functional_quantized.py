"""The `functional` forms with a quantized output, under our names and vLLM's."""

import ml_dtypes
import numpy as np
import pytest
import torch

from infini.ops import functional as F
from infini.ops._records.elementwise.quantized import dynamic_scales, quantized
from tests.faces.tracing import assert_traces_with_unknown_sizes
from tests.support import assert_same_bits, cases
from tests.support.quantized import FP8, uneven

BOUND = torch.tensor([2.0])
WEIGHT = torch.linspace(-1, 2, 384)


def norm(x):
    return F.rms_norm(x, WEIGHT.to(x.device), 0.1)


# The function, its arguments after the input, what it quantizes, its scales' shape, and its bound.
CALLS = [
    ("scaled_quant", (), {}, torch.clone, (5, 1), None),
    ("scaled_fp8_quant", (), {}, torch.clone, (1,), None),
    ("scaled_fp8_quant", (), {"use_per_token_if_dynamic": True}, torch.clone, (5, 1), None),
    ("scaled_int8_quant", (), {}, torch.clone, (5, 1), None),
    ("per_token_group_quant_fp8", (128,), {}, torch.clone, (5, 3), None),
    ("silu_and_mul_per_block_quant", (128, FP8, BOUND), {}, F.silu_and_mul, (5, 2), BOUND),
    ("rms_norm_dynamic_per_token_quant", (WEIGHT, 0.1, FP8, BOUND), {}, norm, (5, 1), BOUND),
    ("rms_norm_per_block_quant", (WEIGHT, 0.1, FP8, [1, 128], BOUND), {}, norm, (5, 3), BOUND),
]


@cases("name, arguments, keywords, first_half, shape, bound", CALLS)
def test_results(device, name, arguments, keywords, first_half, shape, bound):
    x = uneven((5, 384), torch.float32).to(device)
    placed = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
    out, scales, *zero_points = getattr(F, name)(x, *placed, **keywords)
    dtype = torch.int8 if "int8" in name else FP8
    assert_same_bits(scales, dynamic_scales(first_half(x), shape, dtype, bound))
    assert_same_bits(out, quantized(first_half(x), scales, dtype))
    assert scales.is_contiguous()
    assert zero_points == ([None] if "int8" in name else [])
    assert_traces_with_unknown_sizes(getattr(F, name), (x.cpu(), *arguments), keywords)


def test_a_static_scale_is_returned():
    out, scale = F.scaled_fp8_quant(torch.tensor([[1.0, -3]]), BOUND)
    assert scale is BOUND
    assert out.float().tolist() == [[0.5, -1.5]]


@cases("rows, strides", [((5,), (1, 8)), ((8,), (1, 8)), ((3, 3), (3, 1, 12))])
def test_scales_of_groups_are_column_major_and_padded(rows, strides):
    def quantize(x):
        return F.scaled_quant(x, granularity="group")[1]

    x = uneven((*rows, 300), torch.float32)
    expected = dynamic_scales(x, (*rows, 3), FP8)
    torch.compiler.reset()
    compiled = torch.compile(quantize, fullgraph=True, dynamic=True, backend="aot_eager")
    for scales in (quantize(x), compiled(x), torch.from_numpy(quantize(x.numpy()))):
        assert scales.stride() == strides
        assert_same_bits(scales, expected)


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    out, scales = F.scaled_quant(jnp.full((2, 130), 3.5), granularity="group")
    assert out.dtype == ml_dtypes.float8_e4m3fn
    assert np.asarray(scales).tolist() == [[1 / 128] * 2] * 2


def test_the_residual_changes_in_place():
    x, residual = torch.ones(2, 384), torch.ones(2, 384)
    version = residual._version
    F.rms_norm_dynamic_per_token_quant(x, WEIGHT, 0.1, FP8, None, residual)
    assert (x.unique().tolist(), residual.unique().tolist()) == ([1], [2])
    assert residual._version > version


@cases(
    "name, arguments, keywords, pattern",
    [
        ("scaled_quant", (), {"granularity": "row"}, "granularity must be .*got 'row'"),
        ("per_token_group_quant_fp8", (64,), {}, "group_size must be 128, got 64"),
        ("silu_and_mul_per_block_quant", (64, FP8), {}, "group_size must be 128, got 64"),
        ("rms_norm_per_block_quant", (WEIGHT, 0.1, FP8, 128), {}, "group_size .*got 128"),
        ("rms_norm_quant", (), {"granularity": "tensor"}, r"scale_out .*got \[1\]"),
    ],
)
def test_errors(name, arguments, keywords, pattern):
    with pytest.raises(ValueError, match=f"{name}: {pattern}"):
        getattr(F, name)(torch.ones(2, 384), *arguments, **keywords)
