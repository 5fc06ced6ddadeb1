"""Rounds experts to MXFP4. Weights that were MXFP4, as `transformers` expands them where it has no
kernels of its own, come back exactly."""

import torch
from torch import Tensor

from infini.ops import functional

FORMAT = "mxfp4"
_BLOCK = 32
# Halfway between the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_BOUNDARIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_SIGN = 8
_EXPONENT_BIAS, _NAN_SCALE = 127, 255


def _pack_matrix(weight: Tensor) -> Tensor:
    blocks = weight.float().contiguous().unflatten(-1, (-1, _BLOCK))
    magnitudes = blocks.abs()
    largest = magnitudes.amax(-1, keepdim=True)
    # The scale puts the largest magnitude in [4, 8).
    exponents = (largest.frexp().exponent - 3).clamp(min=1 - _EXPONENT_BIAS)
    scaled = magnitudes.mul_(torch.exp2(-exponents.float()))
    codes = torch.bucketize(scaled, blocks.new_tensor(_BOUNDARIES), out_int32=True)
    codes = (codes + _SIGN * blocks.signbit()).to(torch.uint8).flatten(-2)
    scales = torch.where(largest.isfinite(), exponents + _EXPONENT_BIAS, _NAN_SCALE)
    packed: Tensor = functional.pack_weight(
        codes[:, 0::2] | codes[:, 1::2] << 4,
        scales[..., 0].to(torch.uint8),
        source="plain",
        format=FORMAT,
        k=weight.shape[-1],
    )
    return packed


def quantize(weight: Tensor, packed: Tensor) -> None:
    """One expert at a time, since the temporaries are many times its size."""
    for matrix, out in zip(weight, packed, strict=True):
        out.copy_(_pack_matrix(matrix))
