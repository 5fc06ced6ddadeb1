"""Random weights of every packed format as checkpoints store them, and the values they stand for.

`random_weight` is the way in. The tests hold these references against each format's own library.
"""

import dataclasses
import functools
import re
from typing import Literal

import torch
from torch import Tensor

from infini.ops._records import Arguments
from infini.ops._records.product import gguf_types
from infini.ops._records.product.gguf_types import FP4, GGUF_TYPES, e8m0

# One of each kind. The `int` ones have 4, 2 and 1 scales for each row of a tile.
INTEGER_FORMATS = (
    "int4_g128_f16",
    "int4_g32_bf16_zp",
    "int4_g64_f16_zp",
    "int4_g96_bf16",
    "int4_g0_f16_zp",
    "int4_g32_f16_zp_perm",
    "int8_g128_bf16_zp",
    "int8_g32_f16",
    "int8_g0_bf16",
    "int8_g96_f16_perm",
)
FORMATS = (*INTEGER_FORMATS, "fp8", "fp8_g128", "nvfp4", *GGUF_TYPES)

# "ordinary" scales keep weights below about 2. "exact" ones are such that no kernel rounds a
# weight, or its sum with a few thousand others times eighths. "any" are random bits.
Scales = Literal["ordinary", "exact", "any"]

# The column that each field of an AWQ word holds.
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclasses.dataclass
class Weight:
    """A `[..., n, k]` weight."""

    stored: Arguments  # The inputs of `pack_weight`.
    values: Tensor  # Exact, in float64.
    offsets: Tensor | float = 0.0  # The part of the values that does not come from their codes.

    @property
    def format(self) -> str:
        return str(self.stored["format"])

    @functools.cached_property
    def magnitudes(self) -> Tensor:
        """What the error of rounding a weight and its scales is relative to."""
        return (self.values - self.offsets).abs() + torch.as_tensor(self.offsets).abs()


@dataclasses.dataclass
class IntegerFormat:
    bits: int
    group_size: int
    scale_dtype: torch.dtype
    has_zero_points: bool
    is_permuted: bool

    @classmethod
    def parse(cls, format: str) -> "IntegerFormat | None":
        match = re.fullmatch(r"int([48])_g(\d+)_(b?f16)(_zp)?(_perm)?", format)
        if match is None:
            return None
        dtype = torch.float16 if match[3] == "f16" else torch.bfloat16
        return cls(int(match[1]), int(match[2]), dtype, bool(match[4]), bool(match[5]))


def sources_of(format: str) -> tuple[str, ...]:
    if integer := IntegerFormat.parse(format):
        has_awq = integer.bits == 4 and integer.has_zero_points
        return ("plain", "gptq", "gptq_v2", "awq")[: 4 if has_awq else 3]
    if format == "mxfp4":
        return "plain", "gguf"
    return ("gguf",) if format in GGUF_TYPES else ("plain",)


def k_multiple(format: str) -> int:
    if format in GGUF_TYPES:
        return GGUF_TYPES[format].weights
    return {"fp8": 1, "fp8_g128": 1, "nvfp4": 16}.get(format, 32)


def random_weight(
    format: str,
    shape: tuple[int, ...],
    source: str | None = None,
    scales: Scales = "ordinary",
    seed: int | None = None,
) -> Weight:
    """A `[..., n, k]` weight with random codes. One seed gives an `int` weight in any source."""
    source = source or sources_of(format)[0]
    random = _Random(scales, None if seed is None else torch.Generator().manual_seed(seed))
    if source == "gguf":
        weight = _random_gguf(random, format, shape)
    elif integer := IntegerFormat.parse(format):
        weight = _random_integers(random, integer, shape, source)
    elif format in ("fp8", "fp8_g128"):
        weight = _random_fp8(random, format, shape)
    else:
        weight = _random_fp4(random, format, shape)
    weight.stored |= {"source": source, "format": format, "k": shape[-1]}
    return weight


@dataclasses.dataclass
class _Random:
    kind: Scales
    generator: torch.Generator | None

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def bytes(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, generator=self.generator)

    def scales(self, unit: float, dtype: torch.dtype, *shape: int) -> Tensor:
        """From half of `unit`, which is a power of two, to all of it, with either sign."""
        if self.kind == "any":
            return self.bytes(*shape, torch.finfo(dtype).bits // 8).view(dtype).squeeze(-1)
        signs, fractions = 2 * self.integers(0, 2, *shape) - 1, self.integers(0, 2**20, *shape)
        fractions = fractions % 2 if self.kind == "exact" else fractions / 2**20
        return (signs * (1 + fractions) * (unit / 2)).to(dtype)

    def exponents(self, *shape: int) -> Tensor:
        return self.bytes(*shape) if self.kind == "any" else self.integers(123, 126, *shape).byte()


def _words(fields: Tensor, bits: int, dim: int, is_awq: bool = False) -> Tensor:
    """Fields along `dim`, as many to an int32 as fit."""
    per_word, fields = 32 // bits, fields.movedim(dim, -1)
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % per_word))
    fields = fields.reshape(*fields.shape[:-1], fields.shape[-1] // per_word, per_word)
    fields = fields[..., _AWQ_ORDER] if is_awq else fields
    words = (fields << bits * torch.arange(per_word)).sum(-1)
    return words.int().movedim(-1, dim).contiguous()


def _random_integers(
    random: _Random, format: IntegerFormat, shape: tuple[int, ...], source: str
) -> Weight:
    *experts, n, k = shape
    bits, group_size, is_awq = format.bits, format.group_size or k, source == "awq"
    groups = (*experts, n, -(-k // group_size))
    codes = random.integers(0, 2**bits, *shape)
    scales = random.scales(2**-bits, format.scale_dtype, *groups)
    zeros = torch.full(groups, 2 ** (bits - 1))
    if format.has_zero_points:
        zeros = random.integers(0, 2**bits, *groups)
    order = torch.arange(k)
    if format.is_permuted:
        order = random.integers(0, 2**30, *experts, k).argsort()
    g_idx = order // group_size
    group = g_idx.unsqueeze(-2).expand(shape)
    values = (codes - zeros.gather(-1, group)) * scales.double().gather(-1, group)

    stored: Arguments
    if source == "plain":
        stored = {"weight": _words(codes, bits, -1), "scales": scales}
        stored["zeros"] = _words(zeros, bits, -2)
    else:
        stored = {"weight": _words(codes.mT, bits, -1 if is_awq else -2, is_awq)}
        stored["scales"] = scales.mT.contiguous()
        fields = (zeros - 1) % 2**bits if source == "gptq" else zeros
        stored["zeros"] = _words(fields.mT, bits, -1, is_awq)
    if not format.has_zero_points:
        del stored["zeros"]
    return Weight(stored | ({"g_idx": g_idx.int()} if format.is_permuted else {}), values)


def _random_fp8(random: _Random, format: str, shape: tuple[int, ...]) -> Weight:
    *rows, k = shape
    codes, group_size = random.bytes(*shape), k if format == "fp8" else 128
    if random.kind == "exact":
        codes = codes & 0x9F | 0x60  # From 32 on.
    if random.kind != "any":
        codes -= (codes & 0x7F == 0x7F).byte()  # No NaN.
    weight = codes.view(torch.float8_e4m3fn)
    scales = random.scales(2**-8, torch.float32, *rows, -(-k // group_size))
    values = weight.double() * scales.double()[..., torch.arange(k) // group_size]
    return Weight({"weight": weight, "scales": scales}, values)


def _random_fp4(random: _Random, format: str, shape: tuple[int, ...]) -> Weight:
    *rows, k = shape
    stored: Arguments = {"weight": random.bytes(*rows, k // 2)}
    codes = torch.stack([stored["weight"] & 15, stored["weight"] >> 4], -1).flatten(-2)
    if format == "mxfp4":
        stored["scales"] = random.exponents(*rows, k // 32)
        scales = e8m0(stored["scales"]).repeat_interleave(32, -1)
    else:
        stored["scales"] = random.scales(2**6, torch.float8_e4m3fn, *rows, k // 16)
        stored["global_scale"] = random.scales(2**-8, torch.float32, *rows)
        scales = stored["scales"].double() * stored["global_scale"].double().unsqueeze(-1)
        scales = scales.repeat_interleave(16, -1)
    return Weight(stored, FP4[codes.long()] * scales)


def _random_gguf(random: _Random, format: str, shape: tuple[int, ...]) -> Weight:
    kind = GGUF_TYPES[format]
    count = (*shape[:-1], shape[-1] // kind.weights)
    blocks = random.bytes(*count, kind.size_bytes)
    if format == "mxfp4":
        blocks[..., 0] = random.exponents(*count)
    for offset in kind.halves:
        unit = kind.exact_unit if random.kind == "exact" else kind.unit
        # The view needs a last stride of 1, which a computed tensor lacks if it is empty.
        halves = torch.empty(*count, 1, dtype=torch.float16)
        halves.copy_(random.scales(unit, torch.float16, *count, 1))
        blocks[..., offset : offset + 2] = halves.view(torch.uint8)
    for first, size, choices in kind.exact_multipliers if random.kind == "exact" else ():
        chosen = random.integers(0, len(choices), *count, size)
        blocks[..., first : first + size] = torch.tensor(choices)[chosen]
    weight = blocks.flatten(-2)
    return Weight({"weight": weight}, *gguf_types.decode(format, weight))
