"""The method `mxfp4`, in which gpt-oss is published: only the stacks of experts are quantized."""

from typing import ClassVar

from infini.ops.runner.checkpoint import Expectations, Expected, Settings, Tensors
from infini.ops.runner.quantization.patterns import Patterns
from infini.ops.runner.quantization.scheme import Region, Role, Scheme
from infini.ops.runner.quantization.stored import Part, StoredScheme, require_columns

_BLOCK = 32


class _Blocks(StoredScheme):
    """Ranks never cut an expert, so a region is a whole matrix."""

    bits: ClassVar[int] = 4

    def expected(self, region: Region, source: Tensors) -> Expectations:
        require_columns(region, _BLOCK)
        n, k = region.whole_shape
        return {
            "weight_blocks": Expected((n, k // _BLOCK, _BLOCK // 2), ("U8",)),
            "weight_scales": Expected((n, k // _BLOCK), ("U8",)),
        }

    def read(self, region: Region, source: Tensors) -> Part:
        codes, scales = (source.map(f"{region.module}.weight_{x}") for x in ("blocks", "scales"))
        return Part("plain", "mxfp4", len(codes), codes.reshape(len(codes), -1), scales)


class Mxfp4:
    def __init__(self, settings: Settings) -> None:
        key = "modules_to_not_convert"
        self._scheme, self._skipped = _Blocks(), Patterns(settings, key, settings.texts(key))

    def scheme(self, module: str, role: Role) -> Scheme | None:
        is_stack = module.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        return self._scheme if is_stack and not self._skipped.match(module) else None
