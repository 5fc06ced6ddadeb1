"""Integer weights as checkpoints store them, and the values that they stand for."""

import dataclasses
from typing import Any

import torch

from infini.ops._records import Arguments

SOURCES = "gptq", "gptq_v2", "awq", "plain"

_PER_WORD = 8
# The column that each field of an AWQ word holds.
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _words(fields: torch.Tensor, dim: int, is_awq: bool = False) -> torch.Tensor:
    """4-bit fields along `dim`, eight to an int32."""
    fields = fields.long().movedim(dim, -1)
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % _PER_WORD))
    fields = fields.reshape(*fields.shape[:-1], fields.shape[-1] // _PER_WORD, _PER_WORD)
    fields = fields[..., _AWQ_ORDER] if is_awq else fields
    words = (fields << 4 * torch.arange(_PER_WORD)).sum(-1)
    return words.int().movedim(-1, dim).contiguous()


@dataclasses.dataclass
class Int4Weight:
    """`[..., n, k]` codes, with `[..., n, groups]` scales and zero points."""

    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None
    group_size: int

    @classmethod
    def random(
        cls,
        shape: tuple[int, ...],
        group_size: int,
        scale_dtype: torch.dtype,
        has_zero_points: bool,
        generator: torch.Generator | None = None,
    ) -> "Int4Weight":
        groups = (*shape[:-1], -(-shape[-1] // group_size) if group_size else 1)
        codes, zero_points = (torch.randint(16, x, generator=generator) for x in (shape, groups))
        scales = (torch.randn(groups, generator=generator) / 32).to(scale_dtype)
        return cls(codes, scales, zero_points if has_zero_points else None, group_size)

    def with_exact_sums(self) -> "Int4Weight":
        """Scales that are powers of two, so that no kernel rounds a weight or a short sum."""
        scales = torch.where(self.scales > 0, 2**-4, -(2**-5)).to(self.scales.dtype)
        return dataclasses.replace(self, scales=scales)

    @property
    def format(self) -> str:
        dtype = "bf16" if self.scales.dtype == torch.bfloat16 else "f16"
        return f"int4_g{self.group_size}_{dtype}{'' if self.zero_points is None else '_zp'}"

    def values(self) -> torch.Tensor:
        k = self.codes.shape[-1]
        group = torch.arange(k) // (self.group_size or k)
        zero_points = 8 if self.zero_points is None else self.zero_points[..., group]
        return (self.codes - zero_points) * self.scales.double()[..., group]

    def stored_as(self, source: str) -> Arguments:
        """The inputs of `pack_weight`."""
        codes, zeros, is_awq = self.codes, self.zero_points, source == "awq"
        stored: dict[str, Any] = {"source": source, "format": self.format, "k": codes.shape[-1]}
        if source == "plain":
            stored["zeros"] = None if zeros is None else _words(zeros, -2)
            return stored | {"weight": _words(codes, -1), "scales": self.scales}
        if zeros is not None:
            fields = (zeros - 1) % 16 if source == "gptq" else zeros
            stored["zeros"] = _words(fields.mT, -1, is_awq)
        weight = _words(codes.mT, -1 if is_awq else -2, is_awq)
        return stored | {"weight": weight, "scales": self.scales.mT.contiguous()}
