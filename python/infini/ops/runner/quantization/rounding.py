"""Schemes that change a weight as it loads: `--quantize` rounds floats, and `in_floats` decodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from infini import ops
from infini.ops import _rounding
from infini.ops.runner.checkpoint import GGUF_BLOCKS, Expectations, Expected, Tensors
from infini.ops.runner.devices import Array, Arrays
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization.scheme import Matrix, Region, Role, Scheme, new_packed


def read_floats(regions: Sequence[Region], source: Tensors, arrays: Arrays, out: Array) -> None:
    first = 0
    for region in regions:
        part = region.rows.index, region.columns.index
        source.read(f"{region.module}.weight", part, arrays, out[first : first + region.rows.size])
        first += region.rows.size


class _Unquantized:
    """The scheme of floats that are loaded among quantized matrices."""

    bits = 16

    def expected(self, region: Region, source: Tensors) -> Expectations:
        return {"weight": Expected(region.whole_shape)}

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        shape = sum(region.rows.size for region in regions), regions[0].columns.size
        read_floats(regions, source, arrays, floats := arrays.zeros(shape, dtype))
        return [Matrix(floats, None)]


UNQUANTIZED = _Unquantized()


class Rounding(_Unquantized):
    """Both a method and its one scheme. The device holds the floats of one matrix at a time."""

    def __init__(self, choice: str, device: str) -> None:
        if complaint := _rounding.complaint_about(choice, device):
            raise RunnerError(f"--quantize {complaint}")
        self._choice = choice
        self.bits = 8 if choice.startswith(("int8", "fp8", "q8")) else 4

    def scheme(self, module: str, role: Role) -> Scheme | None:
        return self if role == "projection" else None

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        columns = regions[0].columns
        floats = super().load(regions, source, arrays, dtype)[0].array
        format = _rounding.format_for(self._choice, dtype)
        # The whole width counts too, so that ranks leave alone what one process would.
        if not all(_rounding.fits(format, k, arrays.device) for k in (columns.whole, columns.size)):
            return [Matrix(floats, None)]
        packed = new_packed(arrays, format, *floats.shape)
        ops.quantize_weight(floats, format, packed)
        quantize_input = format.upper() in GGUF_BLOCKS and dtype != "float32"
        return [Matrix(packed, format, quantize_input)]


@dataclass(frozen=True)
class _Dequantized:
    stored: Scheme
    bits = 16

    def expected(self, region: Region, source: Tensors) -> Expectations:
        return self.stored.expected(region, source)

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        (region,) = regions
        ((packed, format, _),) = self.stored.load(regions, source, arrays, dtype)
        floats = arrays.zeros((region.rows.size, region.columns.size), dtype)
        ops.dequantize(packed, None, format or "", floats)
        return [Matrix(floats, None)]


def in_floats(scheme: Scheme | None) -> Scheme | None:
    """The scheme for a module that is needed as floats, however the checkpoint stores it."""
    return None if scheme is None or isinstance(scheme, Rounding) else _Dequantized(scheme)
