"""The schemes whose codes are floats of 8 or 4 bits."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from infini.ops._limits import FP8_BLOCK
from infini.ops.runner.checkpoint import FLOATS, Expectations, Expected, Settings, Tensors
from infini.ops.runner.quantization.scheme import Region
from infini.ops.runner.quantization.stored import (
    Host,
    Part,
    Span,
    StoredScheme,
    ceil_div,
    cut,
    require_columns,
)

_FP8, _BYTES = ("F8_E4M3",), ("U8",)


def block_span(settings: Settings, key: str, width_unit: int = FP8_BLOCK) -> Span:
    block = settings.values.get(key)
    if not (
        isinstance(block, list)
        and len(block) == 2
        and all(type(size) is int and 0 < size < 2**31 for size in block)
        and block[1] % width_unit == 0
    ):
        raise settings.error(key, f"[rows, a multiple of {width_unit} columns]")
    return Span(*block)


@dataclass(frozen=True)
class Fp8Codes(StoredScheme):
    """`scales` has each name that writers give the scales, with what one of them then covers."""

    bits: ClassVar[int] = 8
    scales: tuple[tuple[str, Span], ...]

    def _scales_in(self, region: Region, source: Tensors) -> tuple[str, Span]:
        stored = (each for each in self.scales if source.has(f"{region.module}.{each[0]}"))
        return next(stored, self.scales[0])

    def expected(self, region: Region, source: Tensors) -> Expectations:
        name, span = self._scales_in(region, source)
        return {
            "weight": Expected(region.whole_shape, _FP8),
            name: span.expected(region, (*FLOATS, "F8_E8M0")),
        }

    def read(self, region: Region, source: Tensors) -> Part:
        module, rows, columns = region.module, region.rows, region.columns
        name, span = self._scales_in(region, source)
        scales = span.by_row(region, source.map(f"{module}.{name}").astype(np.float32), rows)
        if span.columns:
            cut(region, columns, FP8_BLOCK, "block")
            scales = scales[:, np.array(columns.held[::FP8_BLOCK]) // span.columns]
        codes = source.map(f"{module}.weight")[rows.index, columns.index]
        return Part("plain", "fp8_g128" if span.columns else "fp8", rows.size, codes, scales)


@dataclass(frozen=True)
class Fp4Codes(StoredScheme):
    """`format` is `mxfp4` or `nvfp4`. The latter also has one scale for the whole module."""

    bits: ClassVar[int] = 4
    format: str
    codes: str
    multiplier: str | None = None
    divisor: str | None = None

    @property
    def group_size(self) -> int:
        return 32 if self.format == "mxfp4" else 16

    def expected(self, region: Region, source: Tensors) -> Expectations:
        n, k = region.whole_shape
        scale_dtypes = (*_BYTES, "F8_E8M0") if self.format == "mxfp4" else _FP8
        expected: Expectations = {
            self.codes: Expected((n, ceil_div(k, 2)), _BYTES),
            "weight_scale": Expected((n, ceil_div(k, self.group_size)), scale_dtypes),
        }
        if name := self.multiplier or self.divisor:
            expected[name] = Expected((1,), FLOATS, other_shapes=((),))
        return expected

    def read(self, region: Region, source: Tensors) -> Part:
        module, rows, columns = region.module, region.rows, region.columns
        require_columns(region, self.group_size)
        codes = source.map(f"{module}.{self.codes}")[rows.index, cut(region, columns, 2, "byte")]
        groups = cut(region, columns, self.group_size, "block")
        scales = source.map(f"{module}.weight_scale")[rows.index, groups]
        if self.format == "mxfp4":
            return Part("plain", self.format, rows.size, codes, scales.view(np.uint8))
        by_row = np.repeat(self._global_scale(module, source), rows.size)
        return Part("plain", self.format, rows.size, codes, scales, global_scale=by_row)

    def _global_scale(self, module: str, source: Tensors) -> Host:
        stored = source.map(f"{module}.{self.multiplier or self.divisor}").astype(np.float32)
        return stored if self.multiplier else np.reciprocal(stored)
