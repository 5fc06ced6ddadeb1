"""The schemes whose weights are `(code - zero) * scale`."""

import math
from dataclasses import dataclass

import numpy as np

from infini.ops.runner.checkpoint import Expectations, Expected, Settings, Tensors
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.errors import RunnerError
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

BLOCK = 32  # Widths and groups are multiples of it.
_SCALE_DTYPES = {"float16": "f16", "bfloat16": "bf16"}
_WORDS, _BYTES = ("I32",), ("I8",)


def group_size(settings: Settings, default: int | None = None) -> int:
    """0 for whole rows."""
    size = settings.count("group_size", default, minimum=-1)
    if size != -1 and (size == 0 or size % BLOCK):
        raise settings.error("group_size", f"-1 or a multiple of {BLOCK}")
    return max(size, 0)


def _in_16_bits(scales: Host) -> Host:
    """Formats hold no wider scales, so those take the dtype that rounds them least."""
    if scales.dtype.name in _SCALE_DTYPES:
        return scales
    with np.errstate(all="ignore"):
        rounded = [scales.astype(dtype) for dtype in _SCALE_DTYPES]
        errors = [abs(each.astype(scales.dtype) - scales).sum() for each in rounded]
    return rounded[int(np.argmin(errors))]


def _act_order(region: Region, g_idx: Host, group: int) -> Host | None:
    """`g_idx`, unless it leaves every column in its usual group."""
    in_order = np.arange(len(g_idx)) // (group or len(g_idx))
    if np.array_equal(g_idx, in_order):
        return None
    if not np.array_equal(np.sort(g_idx), in_order):
        raise RunnerError(
            f"the g_idx of {region.module} must give each group {group or len(g_idx)} columns, "
            f"got groups {g_idx.min()} to {g_idx.max()} of other sizes"
        )
    if region.columns.size != region.columns.whole:
        raise RunnerError(
            f"{region.module} has act-order (desc_act), which scatters its groups over the ranks: "
            "run it without --tensor-parallel"
        )
    return g_idx


@dataclass(frozen=True)
class _Integers(StoredScheme):
    bits: int
    span: Span

    @property
    def _per_word(self) -> int:
        return 32 // self.bits

    def _words(self, region: Region, share: Share) -> slice:
        return cut(region, share, self._per_word, "word")

    def _part(
        self,
        region: Region,
        source: str,
        codes: Host,
        *,
        scales: Host,
        zeros: Host | None,
        g_idx: Host | None,
    ) -> Part:
        """`codes` are the region's. The rest are the whole module's, `[N or its words, groups]`."""
        require_columns(region, BLOCK)
        columns = region.columns
        group = self.span.columns if self.span.columns < columns.whole else 0
        if g_idx is not None:
            g_idx = _act_order(region, g_idx, group)
        # A rank that starts inside a group takes smaller groups, which repeat the scales.
        held_group = math.gcd(group, columns.held.start) if group else 0
        groups = np.array(columns.held[::held_group]) // group if group else [0]

        scales = self.span.by_row(region, _in_16_bits(scales), region.rows)[:, groups]
        format = f"int{self.bits}_g{held_group}_{_SCALE_DTYPES[scales.dtype.name]}"
        if zeros is not None:
            format += "_zp"
            zeros = zeros[self._words(region, region.rows), groups]
        if g_idx is not None:
            format += "_perm"
        return Part(source, format, region.rows.size, codes, scales, zeros, g_idx)


@dataclass(frozen=True)
class GptqWords(_Integers):
    """GPTQ's and AWQ's tensors, which have `N` last. `layout` is a source of `pack_weight`."""

    layout: str
    act_order: bool = False

    def expected(self, region: Region, source: Tensors) -> Expectations:
        n, k = region.whole_shape
        groups, n_words = self.span.shape(region)[1], ceil_div(n, self._per_word)
        codes = (k, n_words) if self.layout == "awq" else (ceil_div(k, self._per_word), n)
        expected: Expectations = {
            "qweight": Expected(codes, _WORDS),
            "qzeros": Expected((groups, n_words), _WORDS),
            "scales": Expected((groups, n)),
            "bias": None,  # AutoGPTQ saved a bias of zeros where the model has none.
        }
        if self.act_order or source.has(f"{region.module}.g_idx"):
            expected["g_idx"] = Expected((k,), _WORDS)
        return expected

    def read(self, region: Region, source: Tensors) -> Part:
        module, rows, columns = region.module, region.rows, region.columns
        if rows.whole % self._per_word:
            raise RunnerError(
                f"{module} must have a multiple of {self._per_word} outputs, got {rows.whole}"
            )
        row_words = self._words(region, rows)
        codes = source.map(f"{module}.qweight").T
        if self.layout == "awq":
            codes = codes[row_words, columns.index]
        else:
            codes = codes[rows.index, self._words(region, columns)]
        # GPTQ's own decoder reads these two whatever `sym` and `desc_act` say.
        zeros = source.map(f"{module}.qzeros").T
        g_idx = source.map(f"{module}.g_idx") if source.has(f"{module}.g_idx") else None
        return self._part(
            region,
            self.layout,
            codes,
            scales=source.map(f"{module}.scales").T,
            zeros=None if self._are_symmetric(zeros) else zeros,
            g_idx=g_idx,
        )

    def _are_symmetric(self, zeros: Host) -> bool:
        field = 2 ** (self.bits - 1) - (self.layout == "gptq")
        word = sum(field << shift for shift in range(0, 32, self.bits))
        return self.layout != "awq" and bool((zeros.view(np.uint32) == word).all())


@dataclass(frozen=True)
class PlainIntegers(_Integers):
    """compressed-tensors: unsigned codes in words if `in_words`, or else a signed one a byte."""

    in_words: bool
    symmetric: bool
    act_order: bool

    @property
    def _zeros_are_in_words(self) -> bool:
        return self.in_words and self.span.rows == 1

    def expected(self, region: Region, source: Tensors) -> Expectations:
        n, k = region.whole_shape
        expected: Expectations = {"weight": Expected((n, k), _BYTES)}
        if self.in_words:
            codes = Expected((n, ceil_div(k, self._per_word)), _WORDS)
            expected = {"weight_packed": codes, "weight_shape": None}
        zeros = self.span.expected(region, _BYTES)
        if self._zeros_are_in_words:
            zeros = Expected((ceil_div(n, self._per_word), self.span.shape(region)[1]), _WORDS)
        expected["weight_scale"] = self.span.expected(region)
        expected["weight_zero_point"] = None if self.symmetric else zeros
        if self.act_order:
            expected["weight_g_idx"] = Expected((k,), _WORDS)
        return expected

    def read(self, region: Region, source: Tensors) -> Part:
        module, rows, columns = region.module, region.rows, region.columns
        require_columns(region, BLOCK)
        if self.in_words:
            codes = source.map(f"{module}.weight_packed")[rows.index, self._words(region, columns)]
        else:
            signed = source.map(f"{module}.weight")[rows.index, columns.index]
            codes = (signed.view(np.uint8) ^ 0x80).view(np.int32)
        return self._part(
            region,
            "plain",
            codes,
            scales=source.map(f"{module}.weight_scale"),
            zeros=None if self.symmetric else self._zero_words(region, source),
            g_idx=source.map(f"{module}.weight_g_idx") if self.act_order else None,
        )

    def _zero_words(self, region: Region, source: Tensors) -> Host:
        zeros = source.map(f"{region.module}.weight_zero_point")
        if self._zeros_are_in_words:
            return zeros
        signed = self.span.by_row(region, zeros, Share.all(region.rows.whole))
        fields = (signed.astype(np.int64) + 2 ** (self.bits - 1)) % 2**self.bits
        fields = np.pad(fields, ((0, -len(fields) % self._per_word), (0, 0)))
        shifts = np.arange(0, 32, self.bits)[:, None]
        words: Host = (fields.reshape(-1, self._per_word, fields.shape[1]) << shifts).sum(axis=1)
        return words.astype(np.uint32).view(np.int32)
