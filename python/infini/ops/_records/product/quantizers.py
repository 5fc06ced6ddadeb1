"""The reference of `quantize_weight`, in the fp32 steps that define its result."""

import math

import torch
from torch import Tensor

from infini.ops._records.product.checkpoints import INTEGER_FORMATS, IntegerFormat

QUANTIZED_FORMATS = (*INTEGER_FORMATS, "fp8", "fp8_g128", "q8_0", "q4_0")

_SCALES, _HALF_SCALES = (2.0**-126, 2.0**119), (2.0**-24, 65504.0)


def quantized(weight: Tensor, format: str) -> Tensor:
    """The fp32 values that `[..., k]` weights have in `format`."""
    k, integer = weight.shape[-1], IntegerFormat.parse(format)
    size = integer.group_size if integer else {"fp8": 0, "fp8_g128": 128}.get(format, 32)
    size = size or k
    groups = torch.nn.functional.pad(weight.float(), (0, -k % size))
    groups = groups.reshape(*weight.shape[:-1], -(-k // size), size)
    finite = groups.nan_to_num(0, 0, 0)
    if integer:
        values = _integers(groups, finite, integer)
    elif format in ("fp8", "fp8_g128"):
        scales = (finite.abs().amax(-1, keepdim=True) / 448).clamp(*_SCALES)
        values = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    else:
        values = _gguf(groups, finite, format)
    return values.flatten(-2)[..., :k]


def _integers(groups: Tensor, finite: Tensor, format: IntegerFormat) -> Tensor:
    steps = (1 << format.bits) - 1
    least = finite.amin(-1, keepdim=True).clamp(max=0)
    greatest = finite.amax(-1, keepdim=True).clamp(min=0)
    exact = (greatest - least) / steps
    if not format.has_zero_points:
        exact = torch.maximum(-least, greatest) / (steps / 2)
    exact = exact.clamp(*(_HALF_SCALES if format.scale_dtype == torch.float16 else _SCALES))
    nearest = exact.to(format.scale_dtype)
    raised = nearest.view(torch.int16) + (nearest.float() < exact).short()
    scales = raised.view(format.scale_dtype).float()
    zeros = (-least / scales).clamp(0, steps).round() if format.has_zero_points else (steps + 1) / 2
    codes = ((groups.nan_to_num(0, math.inf, -math.inf) / scales).round() + zeros).clamp(0, steps)
    return codes.sub(zeros).mul(scales)


def _gguf(groups: Tensor, finite: Tensor, format: str) -> Tensor:
    extremes = finite.gather(-1, finite.abs().argmax(-1, keepdim=True))
    scales = (extremes.abs() / 127 if format == "q8_0" else extremes / -8).clamp(-65504, 65504)
    steps = (groups * (1 / scales).masked_fill(scales == 0, 0)).nan_to_num(0)
    if format == "q8_0":
        codes = (steps.double().abs().clamp(max=127) + 0.5).floor().float() * steps.sign() + 0
    else:
        codes = (steps + 8.5).clamp(0, 15).floor() - 8
    return codes * scales.half().float()
