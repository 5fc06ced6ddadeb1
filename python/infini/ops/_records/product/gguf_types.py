"""Decoders of GGUF's block types, in float64, for machines that lack the `gguf` package."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP4 = torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
_NON_LINEAR = torch.tensor(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
)


def e8m0(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.double() - 127).masked_fill(exponents == 255, math.nan)


def _half(blocks: Tensor, offset: int) -> Tensor:
    pairs = blocks[:, offset : offset + 2].flatten().clone()
    return pairs.view(torch.float16).double().unsqueeze(-1)


def _fields(data: Tensor, bits: int, width: int) -> Tensor:
    """Each `width` bytes give their lowest fields, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(-1)
    runs = data.reshape(len(data), data.shape[1] // width, 1, width)
    return runs.bitwise_right_shift(shifts).flatten(1).long() % (1 << bits)


def _small_codes(data: Tensor) -> Tensor:
    """32 codes in 16 bytes, after 4 bytes of fifth bits if there are 20."""
    low = _fields(data[:, -16:], 4, 16)
    return low if data.shape[1] == 16 else low + 16 * _fields(data[:, :4], 1, 1)


# Each decoder gives the weights of `[count, bytes]` blocks as a scaled code, and an offset if any.
_Parts = tuple[Tensor, Tensor | None]


def _k_quant(blocks: Tensor) -> _Parts:
    first, second, rest = blocks[:, 4:16].long().split(4, 1)
    multipliers = torch.cat([first & 63, (rest & 15) + 16 * (first >> 6)], 1)
    mins = torch.cat([second & 63, (rest >> 4) + 16 * (second >> 6)], 1)
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        codes += 16 * _fields(blocks[:, 16:48], 1, 32)
    scales, least = _half(blocks, 0) * multipliers, _half(blocks, 2) * mins
    return scales.repeat_interleave(32, 1) * codes, -least.repeat_interleave(32, 1)


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return scales.repeat_interleave(16, 1) * (codes - 32), None


def _iq4_xs(blocks: Tensor) -> _Parts:
    multipliers = _fields(blocks[:, 4:8], 4, 1) + 16 * _fields(blocks[:, 2:4], 2, 1) - 32
    scales = (_half(blocks, 0) * multipliers).repeat_interleave(32, 1)
    return scales * _NON_LINEAR[_fields(blocks[:, 8:], 4, 16)], None


def _iq4_nl(blocks: Tensor) -> _Parts:
    return _half(blocks, 0) * _NON_LINEAR[_small_codes(blocks[:, 2:])], None


def _mxfp4(blocks: Tensor) -> _Parts:
    return e8m0(blocks[:, :1]) * FP4[_small_codes(blocks[:, 1:])], None


def _q8_0(blocks: Tensor) -> _Parts:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8), None


def _centered(blocks: Tensor) -> _Parts:
    middle = 8 if blocks.shape[1] == 18 else 16
    return _half(blocks, 0) * (_small_codes(blocks[:, 2:]) - middle), None


def _affine(blocks: Tensor) -> _Parts:
    return _half(blocks, 0) * _small_codes(blocks[:, 4:]), _half(blocks, 2).expand(-1, 32)


class GgufType(NamedTuple):
    weights: int
    size_bytes: int
    decode: Callable[[Tensor], _Parts]
    halves: tuple[int, ...]  # Where its fp16 scales are.
    unit: float  # A scale that keeps the weights below 2.
    # Multipliers so small that each weight fits bf16's 8 bits: offset, bytes and their values.
    exact_multipliers: tuple[tuple[int, int, tuple[int, ...]], ...] = ()

    @property
    def exact_unit(self) -> float:
        """`unit` for such multipliers."""
        return self.unit * (16 if self.exact_multipliers else 1)


_SMALL_K_QUANT = (4, 4, (1, 2, 3)), (8, 4, (0, 5, 31)), (12, 4, (0x01, 0x72, 0xF3))
_SMALL_IQ4_XS = (2, 2, (0xAA,)), (4, 4, (0x11, 0x12, 0x21, 0x22))

GGUF_TYPES = {
    "q4_0": GgufType(32, 18, _centered, (0,), 2**-3),
    "q4_1": GgufType(32, 20, _affine, (0, 2), 2**-4),
    "q5_0": GgufType(32, 22, _centered, (0,), 2**-4),
    "q5_1": GgufType(32, 24, _affine, (0, 2), 2**-5),
    "q8_0": GgufType(32, 34, _q8_0, (0,), 2**-7),
    "q4_k": GgufType(256, 144, _k_quant, (0, 2), 2**-9, _SMALL_K_QUANT),
    "q5_k": GgufType(256, 176, _k_quant, (0, 2), 2**-10, _SMALL_K_QUANT),
    "q6_k": GgufType(256, 210, _q6_k, (208,), 2**-11, ((192, 16, (1, 2, 3, 253, 255)),)),
    "iq4_nl": GgufType(32, 18, _iq4_nl, (0,), 2**-7),
    "iq4_xs": GgufType(256, 136, _iq4_xs, (0,), 2**-11, _SMALL_IQ4_XS),
    "mxfp4": GgufType(32, 17, _mxfp4, (), 1),
}


def decode(format: str, rows: Tensor) -> tuple[Tensor, Tensor | float]:
    """The weights that uint8 `rows` hold, and the part of them that is an offset."""
    kind = GGUF_TYPES[format]
    shape = (*rows.shape[:-1], rows.shape[-1] // kind.size_bytes * kind.weights)
    scaled, offsets = kind.decode(rows.reshape(rows.numel() // kind.size_bytes, kind.size_bytes))
    if offsets is None:
        return scaled.reshape(shape), 0.0
    return (scaled + offsets).reshape(shape), offsets.reshape(shape)
