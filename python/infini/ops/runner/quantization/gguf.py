"""GGUF's types, in which a row is a run of blocks that each hold their own scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infini import ops
from infini.ops.runner.checkpoint import GGUF_BLOCKS, Expectations, Expected, Settings, Tensors
from infini.ops.runner.devices import Arrays, upload
from infini.ops.runner.quantization.scheme import Matrix, Region, Role, Scheme, new_packed
from infini.ops.runner.quantization.stored import Host, cut


@dataclass(frozen=True)
class GgufBlocks:
    type: str

    @property
    def bits(self) -> int:
        return next(int(character) for character in self.type if character.isdigit())

    def expected(self, region: Region, source: Tensors) -> Expectations:
        return {"weight": Expected(region.whole_shape, (self.type,))}

    def load(
        self, regions: Sequence[Region], source: Tensors, arrays: Arrays, dtype: str
    ) -> list[Matrix]:
        parts = [self._read(region, source) for region in regions]
        blocks = parts[0] if len(parts) == 1 else np.concatenate(parts)
        format, k = self.type.lower(), regions[0].columns.size
        packed = new_packed(arrays, format, len(blocks), k)
        on_device = blocks if arrays.device == "cpu" else upload(arrays, blocks, "uint8")
        ops.pack_weight(on_device, None, None, None, None, "gguf", format, k, packed)
        return [Matrix(packed, format, quantize_input=dtype != "float32")]

    def _read(self, region: Region, source: Tensors) -> Host:
        rows, weights = source.map(f"{region.module}.weight"), GGUF_BLOCKS[self.type]
        held = cut(region, region.columns, weights, "block")
        block_bytes = rows.shape[1] * weights // region.columns.whole
        return rows[region.rows.index, held.start * block_bytes : held.stop * block_bytes]


class Gguf:
    """`types` has the type of each module that does not hold floats."""

    def __init__(self, settings: Settings) -> None:
        self._types = settings.section("types")

    def scheme(self, module: str, role: Role) -> Scheme | None:
        if not self._types.has(module):
            return None
        return GgufBlocks(self._types.choice(module, (*GGUF_BLOCKS,)))
