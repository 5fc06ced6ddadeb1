"""The method `compressed-tensors`, which llm-compressor writes."""

from collections.abc import Collection

from infini.ops._limits import FP8_BLOCK
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization.floats import Fp4Codes, Fp8Codes, block_span
from infini.ops.runner.quantization.integers import BLOCK, PlainIntegers
from infini.ops.runner.quantization.patterns import Patterns
from infini.ops.runner.quantization.scheme import Role, Scheme
from infini.ops.runner.quantization.stored import PER_ROW, PER_TENSOR, Span

_FP4_SCHEMES = {
    "mxfp4-pack-quantized": Fp4Codes("mxfp4", "weight_packed"),
    "nvfp4-pack-quantized": Fp4Codes("nvfp4", "weight_packed", divisor="weight_global_scale"),
}
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_FP4_SCHEMES)


class _Targets:
    """Names, `re:` patterns and class names. As in the library, they rank in that order, and
    patterns among themselves alphabetically."""

    def __init__(self, settings: Settings, key: str, targets: Collection[str]) -> None:
        self._targets = set(targets)
        self._patterned = sorted(target for target in self._targets if target.startswith("re:"))
        self._patterns = Patterns(settings, key, [target[3:] for target in self._patterned])

    def best(self, module: str, role: Role) -> str | None:
        if module in self._targets:
            return module
        if (index := self._patterns.first_match(module)) is not None:
            return self._patterned[index]
        class_name = "Embedding" if role == "embedding" else "Linear"
        return class_name if class_name in self._targets else None


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        # Sparse weights that are stored dense are just weights with many zeros.
        settings.section("sparsity_config").require(format="dense")
        settings.require(transform_config={}, moe_sparsity_config={})
        self._origin = settings.origin
        groups = settings.section("config_groups")
        self._schemes: dict[str, Scheme | None] = {}
        for name in groups.values:
            group = groups.section(name)
            scheme = None
            if group.has("weights"):
                format = (group if group.has("format") else settings).choice("format", _FORMATS)
                scheme = _scheme_of(format, group.section("weights"))
            self._schemes |= dict.fromkeys(group.texts("targets"), scheme)
        self._targets = _Targets(settings, "config_groups", self._schemes)
        self._ignored = _Targets(settings, "ignore", settings.texts("ignore"))

    def scheme(self, module: str, role: Role) -> Scheme | None:
        target = self._targets.best(module, role)
        if target is None or self._ignored.best(module, role) is not None:
            return None
        if role == "embedding" and self._schemes[target] is not None:
            raise RunnerError(f"{self._origin} quantizes {module}, which must hold floats")
        return self._schemes[target]


def _scheme_of(format: str, weights: Settings) -> Scheme:
    weights.require(dynamic=False)
    if format in _FP4_SCHEMES:
        scheme = _FP4_SCHEMES[format]
        weights.require(type="float", num_bits=4, symmetric=True, group_size=scheme.group_size)
        return scheme
    kinds = {"float-quantized": ("float",), "naive-quantized": ("int", "float")}
    if weights.any_case("type", kinds.get(format, ("int",)), "int") == "float":
        weights.require(num_bits=8, symmetric=True)
        return Fp8Codes((("weight_scale", _span(weights, FP8_BLOCK)),))

    bits, in_words = weights.choice("num_bits", (4, 8), 8), format == "pack-quantized"
    # "weight" and "static" only chose the order in which the columns were rounded.
    orders = (None, False, "weight", "static", True, "group", "dynamic")
    return PlainIntegers(
        bits=bits if in_words else 8,
        span=_span(weights, BLOCK),
        in_words=in_words,
        symmetric=weights.flag("symmetric", default=True),
        act_order=weights.choice("actorder", orders) in (True, "group", "dynamic"),
    )


def _span(weights: Settings, width_unit: int) -> Span:
    size = weights.count("group_size", 0, minimum=-1)
    implied = {0: "tensor", -1: "channel"}.get(size, "group")
    strategy = weights.any_case("strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "block":
        return block_span(weights, "block_structure", width_unit)
    if strategy == "group":
        if size <= 0 or size % width_unit:
            raise weights.error("group_size", f"a multiple of {width_unit}")
        return Span(1, size)
    return PER_ROW if strategy == "channel" else PER_TENSOR
