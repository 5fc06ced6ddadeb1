"""The methods `gptq` and `awq`, whose configs share most of their keys."""

from abc import ABC, abstractmethod

from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.quantization.integers import GptqWords, group_size
from infini.ops.runner.quantization.patterns import Patterns
from infini.ops.runner.quantization.scheme import Role, Scheme
from infini.ops.runner.quantization.stored import Span


def _names_in_block(settings: Settings) -> tuple[str, ...]:
    """The endings of the quantized modules' names, which come in a list of lists, or in one."""
    key = "modules_in_block_to_quantize"
    if not settings.has(key):
        return ("",)
    stages = settings.values[key]
    if isinstance(stages, list) and all(isinstance(stage, list) for stage in stages):
        settings = settings.with_values({key: [name for stage in stages for name in stage]})
    return tuple(settings.texts(key))


class _GptqFamily(ABC):
    def __init__(self, settings: Settings) -> None:
        self._default = self._parse(settings)
        self._has_head = settings.flag("lm_head")
        self._endings = _names_in_block(settings)
        self._block = settings.text("block_name_to_quantize") or ""
        # AutoAWQ looks for these anywhere in a name, and transformers matches them as patterns.
        self._skipped = settings.texts("modules_to_not_convert")
        self._skipped_patterns = Patterns(settings, "modules_to_not_convert", self._skipped)

        # GPTQModel's rules. Those that leave a module out come first, then those that change its
        # settings, and the first that matches decides.
        section = settings.section("dynamic")
        rules = sorted(section.values, key=lambda rule: not rule.startswith("-:"))
        self._rule_schemes = [
            None if rule.startswith("-:") else self._parse_rule(settings, section.section(rule))
            for rule in rules
        ]
        expressions = [rule[2:] if rule.startswith(("+:", "-:")) else rule for rule in rules]
        self._rules = Patterns(settings, "dynamic", expressions)

    def scheme(self, module: str, role: Role) -> Scheme | None:
        if role == "projection":
            is_listed = module.startswith(self._block) and module.endswith(self._endings)
        else:
            is_listed = role == "head" and self._has_head
        is_skipped = any(name in module for name in self._skipped)
        if not is_listed or is_skipped or self._skipped_patterns.match(module):
            return None
        rule = self._rules.first_match(module)
        return self._default if rule is None else self._rule_schemes[rule]

    def _parse_rule(self, settings: Settings, changes: Settings) -> Scheme:
        return self._parse(changes.with_defaults(settings.values))

    def _parse(self, settings: Settings) -> Scheme:
        settings.require(is_marlin_format=False, pack_dtype="int32", adapter=None, rotation=None)
        return self._scheme_from(settings, Span(1, group_size(settings, 128)))

    @abstractmethod
    def _scheme_from(self, settings: Settings, span: Span) -> Scheme: ...


class Gptq(_GptqFamily):
    def _scheme_from(self, settings: Settings, span: Span) -> Scheme:
        key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
        layout = settings.any_case(key, ("gptq", "gptq_v2"), "gptq")
        return GptqWords(settings.choice("bits", (4, 8)), span, layout, settings.flag("desc_act"))


class Awq(_GptqFamily):
    def _scheme_from(self, settings: Settings, span: Span) -> Scheme:
        settings.require(bits=4, zero_point=True)
        settings.any_case("version" if settings.has("version") else "format", ("gemm",), "gemm")
        if settings.text("backend") == "llm-awq":
            raise settings.error("backend", "one that stores the gemm layout")
        return GptqWords(4, span, "awq")
