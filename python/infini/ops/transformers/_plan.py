"""Decides for each module of a model whether to replace it."""

from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from infini.ops.transformers import _activations, _attention, _classes, _operands, _stock
from infini.ops.transformers._kinds import KINDS

# These compute nothing, or only hold others, so the report leaves them out.
_UNLISTED = (
    *(nn.Embedding, nn.Dropout, nn.Identity),
    *(nn.ModuleList, nn.ModuleDict, nn.Sequential, PreTrainedModel),
)


class Plan(NamedTuple):
    kinds: dict[str, str]
    """The key in `KINDS` of each module to replace, by its name."""
    skipped: dict[str, str]


def _kind(module: object) -> str | None:
    stock = _stock.CLASSES.get(type(module))
    return stock.kind if stock else None


def _reason_in_settings(module: Any, name: str) -> str | None:
    """What would make it decline every call."""
    stock = _stock.CLASSES[type(module)]
    if "act_fn" in stock.children:
        activation = type(getattr(module, "act_fn", None))
        if activation not in _activations.NAMES:
            return f"its activation is {activation.__name__}"
        return _classes.learn(activation)
    if name == "convolution" and module.groups != 1:
        return "its channels are in groups"
    if name == "other attention":
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
        if chosen not in ("sdpa", _attention.NAME):
            return f'its attention is "{chosen}"'
    # Many families share this code, around children of any kind.
    if (
        name in ("decoder layer", "sparse MLP")
        and not _classes.kind_in_known_file(type(module))
        and any(_kind(module._modules.get(child)) != kind for child, kind in stock.children.items())
    ):
        return f"{type(module).__name__} runs its own code"
    return None


def _reason_to_skip(module: nn.Module) -> str | None:
    """Of a module whose class we know."""
    if "forward" in vars(module):
        return "its forward is already replaced, as offloading does"
    name = _stock.CLASSES[type(module)].name
    kind = KINDS[name]
    if not (kind.accelerated or kind.runs_own_code):
        return f"{type(module).__name__} runs its own code"
    dtypes = (*_operands.DTYPES, _operands.FP8) if kind.takes_fp8 else _operands.DTYPES
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or parameter.dtype not in dtypes:
            return "its weights are quantized or sharded"
    return _reason_in_settings(module, name)


def _reason_to_skip_rotary(
    name: str, modules: dict[str, nn.Module], kinds: dict[str, str]
) -> str | None:
    """Its table serves only the attention that we write out ourselves. Any other may change the
    angles in place, which a compiled step cannot detect."""
    scope = name[: name.rfind(".") + 1]
    readers = [
        kinds.get(other)
        for other, module in modules.items()
        if other.startswith(scope)
        and (type(module).__name__.endswith("Attention") or kinds.get(other) == "attention")
    ]
    if "attention" not in readers:
        return f"{type(modules[name]).__name__} runs its own code"
    return None if set(readers) == {"attention"} else "a skipped attention module reads its angles"


def _is_part_of_its_parent(name: str, modules: dict[str, nn.Module], kinds: dict[str, str]) -> bool:
    parent, _, child = name.rpartition(".")
    if parent not in kinds:
        return False
    if kinds[parent] in ("delta rule", "causal convolution"):
        return type(modules[name]) is nn.Conv1d
    expected = _stock.CLASSES[type(modules[parent])].children.get(child)
    return expected in ("activation", "router") and _kind(modules[name]) == expected


def plan(model: nn.Module) -> Plan:
    modules = dict(model.named_modules())
    unknown = {cls: _classes.learn(cls) for cls in set(map(type, modules.values()))}
    reasons = {name: unknown[type(each)] or _reason_to_skip(each) for name, each in modules.items()}
    kinds = {
        name: _stock.CLASSES[type(module)].name
        for name, module in modules.items()
        if reasons[name] is None
    }
    for name in [name for name, kind in kinds.items() if kind == "rotary"]:
        if reason := _reason_to_skip_rotary(name, modules, kinds):
            reasons[name] = reason
            del kinds[name]
    skipped = {
        name: reason
        for name, reason in reasons.items()
        if reason
        and not isinstance(modules[name], _UNLISTED)
        and not _is_part_of_its_parent(name, modules, kinds)
    }
    return Plan(kinds, skipped)
