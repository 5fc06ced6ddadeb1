"""Inputs and the float64 reference for matrix products."""

import torch

from infini import ops
from infini.ops._records.product.reference import assert_product, truncation_error

__all__ = [
    "FP8_SCALES",
    "assert_packed_product",
    "assert_product",
    "dequantized",
    "pack",
    "quantize",
    "random_factor",
    "scale_shapes",
]

FP8_SCALES = ["tensor", "line", "block", "mixed", "deep", "fine"]


def random_factor(shape, dtype):
    return torch.randn(shape).to(dtype)


def pack(target, weight, layout="contiguous"):
    """A `Weight` from `checkpoints.random_weight`, packed on the target."""
    *rows, k = weight.values.shape
    row_size = ops.packed_row_size(weight.format, rows[-1], k, target.platform)
    stored = {
        name: target.input(value, layout) if torch.is_tensor(value) else value
        for name, value in weight.stored.items()
    }
    packed = target.output((*rows, row_size), torch.uint8)
    target.run(ops.pack_weight, **stored, packed=packed)
    return packed


def quantize(target, weight, format, layout="contiguous"):
    """A float tensor, quantized and packed on the target."""
    *rows, k = weight.shape
    row_size = ops.packed_row_size(format, rows[-1], k, target.platform)
    packed = target.output((*rows, row_size), torch.uint8)
    target.run(ops.quantize_weight, target.input(weight, layout), format, packed)
    return packed


def dequantized(target, packed, format, k):
    out = target.output((*packed.shape[:-1], k), torch.float32)
    target.run(ops.dequantize, packed, None, format, out)
    return out.cpu()


def assert_packed_product(out, input, weight, bias=None):
    """`out` is `linear` of a random `input` on an `[n, k]` `Weight`, on any kernel.

    A kernel may round a weight's scale, its offset and itself to the dtype. The errors of the terms
    have random signs, and add up to a deviation of less than half an `eps` of their norm.
    """
    dtype = torch.finfo(input.dtype)
    term_error = 3 * dtype.eps + truncation_error(input.shape[-1])
    magnitudes = weight.magnitudes.clamp(min=dtype.smallest_normal)
    assert_product(
        out, input, weight.values.T, bias, term_error=term_error, b_magnitudes=magnitudes.T
    )


def scale_shapes(scales, m, n, k):
    """Of `scale_a` and `scale_b`, for one of `FP8_SCALES`."""
    depth_blocks, column_blocks = -(-k // 128), -(-n // 128)
    return {
        "tensor": ((), (1,)),
        "line": ((m, 1), (1, n)),
        "block": ((m, depth_blocks), (depth_blocks, column_blocks)),
        "mixed": ((m, 1), (1, column_blocks)),
        "deep": ((1, depth_blocks), (1, n)),
        "fine": ((m, depth_blocks), (depth_blocks, n)),
    }[scales]
