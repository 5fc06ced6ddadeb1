"""Finds the kind of a class of module from its code, and enters it in `_stock.CLASSES`."""

import inspect
import sys

import transformers
from torch import nn

from infini.ops.transformers import _activations, _code, _known, _own_code, _replace, _stock
from infini.ops.transformers._kinds import KINDS, KINDS_BY_CHILD_NAME

_KINDS_BY_CLASS: dict[type, str] = {
    nn.Linear: "linear",
    nn.LayerNorm: "layer norm",
    nn.RMSNorm: "PyTorch's RMS norm",
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), "convolution"),
    **dict.fromkeys(_activations.NAMES, "activation"),
}

# Our fingerprints are those of one version. Earlier ones spell the same arithmetic in other ways,
# so up to this version the classes of these files are known by their names.
_LAST_KNOWN_VERSION = (5, 17)
_KNOWN_FILES = [
    f"transformers.models.{name}.modeling_{name}"
    for name in (
        *("granite", "granitemoe", "llama", "mistral", "mixtral"),
        *("qwen2", "qwen3", "qwen3_moe"),
    )
]
_KINDS_BY_CLASS_SUFFIX = {
    "RMSNorm": "norm",
    "MLP": "gated MLP",
    "TopKRouter": "router",
    "Experts": "experts",
    "MoeBlock": "sparse MLP",
    "MoE": "sparse MLP",
    "RotaryEmbedding": "rotary",
    "Attention": "attention",
    "DecoderLayer": "decoder layer",
}


def kind_in_known_file(cls: type) -> str | None:
    version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    if version > _LAST_KNOWN_VERSION or cls.__module__ not in _KNOWN_FILES:
        return None
    if getattr(sys.modules[cls.__module__], cls.__name__, None) is not cls:
        return None
    kinds = (kind for end, kind in _KINDS_BY_CLASS_SUFFIX.items() if cls.__name__.endswith(end))
    return next(kinds, None)


def _looks_up_plainly(cls: type) -> bool:
    """We read a module's parameters where `nn.Module` keeps them."""
    names = "__getattr__", "__getattribute__"
    return all(getattr(cls, name) is getattr(nn.Module, name) for name in names)


def _kind_of_own_code(own: _own_code.OwnCode) -> str:
    if "delta rule" in own.swapped:
        return "delta rule"
    return "other attention" if "attention" in own.swapped else "causal convolution"


def _enter(
    cls: type[nn.Module], name: str, read: list[_stock.Pin], own: _own_code.OwnCode | None
) -> str | None:
    kind = KINDS[name]
    source = sys.modules[cls.__module__]
    pins = [
        *(_stock.pin(cls, each) for each in ("forward", *kind.methods)),
        *(_stock.pin(source, each) for each in kind.helpers),
        *(_stock.pin(nn.functional, each) for each in kind.torch_functions),
        *read,
        *(own.pins if own else ()),
    ]
    for owner, attribute, function in pins:
        if function is None:
            return f"{owner.__name__}.{attribute} is patched"
    used = frozenset(inspect.unwrap(cls.forward).__code__.co_names)
    if not used.issuperset(kind.needs):
        return f"{cls.__name__} is not built as we know it"

    unique = tuple({(id(pin[0]), pin[1]): pin for pin in pins}.values())
    all_pins = (*unique, (cls, "__call__", _stock.CALL))
    if known := _stock.CLASSES.get(cls):
        if known.name != name:  # Models that are already accelerated rely on the entry.
            return f"{cls.__name__} is patched"
        if known.pins == all_pins:
            return None
    accelerated = kind.accelerated
    if own:
        accelerated = _own_code.trying(accelerated, own.forward) if accelerated else own.forward
    children = used.difference(kind.parameters) if kind.skips_children else frozenset()
    _stock.CLASSES[cls] = _stock.StockClass(
        name=name,
        kind=kind.stands_for or name,
        pins=all_pins,
        children={child: each for child, each in KINDS_BY_CHILD_NAME.items() if child in children},
        parameters=kind.parameters,
        names=used,
        source=source,
        forward=(
            _replace.make_forward(cls, unique, accelerated, kind.inputs)
            if accelerated
            else cls.forward
        ),
        check=_activations.CHECKS.get(cls),
    )
    return None


def learn(cls: type[nn.Module]) -> str | None:
    """Enters `cls` in `_stock.CLASSES`, or says why we must leave its modules alone."""
    if name := _KINDS_BY_CLASS.get(cls) or kind_in_known_file(cls):
        return _enter(cls, name, [], None)
    unknown = f"{cls.__name__} runs its own code"
    if cls.__module__.startswith("torch.") or issubclass(cls, transformers.PreTrainedModel):
        return unknown
    if cls.forward is nn.Module.forward:
        return unknown
    if _stock.pin(cls, "forward")[2] is None:
        return f"{cls.__name__}.forward is patched"
    # A subclass that only inherits its `forward` exists to change something else.
    if "forward" in vars(cls) and _looks_up_plainly(cls):
        reading = _code.read(vars(cls)["forward"], cls)
        if known := _known.MODULES.get(reading.fingerprint or ""):
            own = _own_code.of(cls) if KINDS[known.kind].runs_own_code else None
            return _enter(cls, known.kind, reading.pins, own)
    own = _own_code.of(cls)
    return _enter(cls, _kind_of_own_code(own), [], own) if own else unknown


# The experts implementation "infini" asks about them too, in models that we never see.
for _activation in _activations.NAMES:
    learn(_activation)
