"""`--quantize`: float weights, rounded to nearest as they load."""

from collections.abc import Sequence

from infini import ops
from infini.ops import _rounding
from infini.ops.runner.checkpoint import Expectations, Expected, Source
from infini.ops.runner.devices import Arrays
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization.scheme import Matrix, Region, Role, Scheme, new_packed


class Rounding:
    """Both a method and its one scheme. The device holds the floats of one matrix at a time."""

    def __init__(self, choice: str, device: str) -> None:
        if complaint := _rounding.complaint_about(choice, device):
            raise RunnerError(f"--quantize {complaint}")
        self._choice = choice
        self.bits = 8 if choice.startswith(("int8", "fp8", "q8")) else 4

    def scheme(self, module: str, role: Role) -> Scheme | None:
        return self if role == "projection" else None

    def expected(self, region: Region, source: Source) -> Expectations:
        return {"weight": Expected(region.whole_shape)}

    def load(
        self, regions: Sequence[Region], source: Source, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        columns = regions[0].columns
        floats = arrays.zeros((sum(region.rows.size for region in regions), columns.size), dtype)
        first = 0
        for region in regions:
            rows = floats[first : first + region.rows.size]
            source.read(f"{region.module}.weight", (region.rows.index, columns.index), arrays, rows)
            first += region.rows.size

        format = _rounding.format_for(self._choice, dtype)
        # The whole width counts too, so that ranks leave alone what one process would.
        if not all(_rounding.fits(format, k, arrays.device) for k in (columns.whole, columns.size)):
            return [Matrix(floats, None)]
        packed = new_packed(arrays, format, *floats.shape)
        ops.quantize_weight(floats, format, packed)
        return [Matrix(packed, format)]
