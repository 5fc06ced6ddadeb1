"""NVIDIA's ModelOpt, as `hf_quant_config.json` or the model's config describes it."""

import fnmatch

from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.quantization.floats import Fp4Codes, Fp8Codes
from infini.ops.runner.quantization.patterns import Patterns
from infini.ops.runner.quantization.scheme import Role, Scheme
from infini.ops.runner.quantization.stored import PER_TENSOR

_NVFP4 = Fp4Codes("nvfp4", "weight", multiplier="weight_scale_2")
_SCHEMES: dict[str, Scheme] = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": Fp8Codes((("weight_scale", PER_TENSOR),)),
}


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        if settings.has("quantization"):
            settings = settings.section("quantization")
        self._scheme = _SCHEMES[settings.any_case("quant_algo", (*_SCHEMES,))]
        if self._scheme is _NVFP4:
            settings.require(group_size=_NVFP4.group_size)

        key = "exclude_modules" if settings.has("exclude_modules") else "ignore"
        # Early versions wrote no list and left the head alone. Then came parts of names, and
        # then wildcards.
        self._skipped = settings.texts(key) if settings.has(key) else ["lm_head"]
        self._wildcards = Patterns(settings, key, [*map(fnmatch.translate, self._skipped)])

    def scheme(self, module: str, role: Role) -> Scheme | None:
        is_skipped = any(name in module for name in self._skipped) or self._wildcards.match(module)
        return None if role == "embedding" or is_skipped else self._scheme
