"""Inputs and the float64 reference for matrix products."""

import torch

from infini import ops
from infini.ops._records.product.reference import assert_product

__all__ = ["assert_product", "pack", "random_factor"]


def random_factor(shape, dtype):
    return torch.randn(shape).to(dtype)


def pack(target, weight, source="plain", layout="contiguous"):
    """An `Int4Weight`, packed on the target."""
    *rows, k = weight.codes.shape
    row_size = ops.packed_row_size(weight.format, rows[-1], k, target.platform)
    stored = {
        name: target.input(value, layout) if torch.is_tensor(value) else value
        for name, value in weight.stored_as(source).items()
    }
    packed = target.output((*rows, row_size), torch.uint8)
    target.run(ops.pack_weight, **stored, packed=packed)
    return packed
