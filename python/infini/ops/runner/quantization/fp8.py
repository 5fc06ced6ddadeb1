"""The method `fp8`: DeepSeek's blocks, or one scale for a matrix."""

import re

from infini.ops._limits import FP8_BLOCK
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.quantization.floats import Fp8Codes, block_span
from infini.ops.runner.quantization.patterns import Patterns
from infini.ops.runner.quantization.scheme import Role, Scheme
from infini.ops.runner.quantization.stored import PER_TENSOR, Span

# Qwen lists a router even for a model without experts, where it would match `mlp.gate_proj`.
_ROUTER = re.compile(r"model\.language_model\.layers\.\d+\.mlp\.gate")


class Fp8:
    def __init__(self, settings: Settings) -> None:
        settings.require(fmt="e4m3")
        if settings.texts("modules_to_convert"):
            raise settings.error("modules_to_convert", "empty")
        inverse_span = span = PER_TENSOR
        if settings.has("weight_block_size"):
            inverse_span = span = block_span(settings, "weight_block_size")
        elif "weight_block_size" not in settings.values:
            # Left out, it means blocks to transformers, and none to the writers of `weight_scale`.
            inverse_span = Span(FP8_BLOCK, FP8_BLOCK)
        self._scheme = Fp8Codes((("weight_scale_inv", inverse_span), ("weight_scale", span)))

        key = "modules_to_not_convert"
        key = key if settings.has(key) else "ignored_layers"
        self._skipped = tuple(name for name in settings.texts(key) if not _ROUTER.fullmatch(name))
        self._skipped_patterns = Patterns(settings, key, self._skipped)

    def scheme(self, module: str, role: Role) -> Scheme | None:
        is_skipped = module.endswith(self._skipped) or self._skipped_patterns.match(module)
        return None if role != "projection" or is_skipped else self._scheme
