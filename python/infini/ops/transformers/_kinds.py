"""The kinds of module that we recognize, and what stands in for each."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers.activations import SiLUActivation

from infini.ops.transformers import _modules, _operands, _replace, _rope, _stock

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_SOURCES = [f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES]


class _Kind(NamedTuple):
    accelerated: Callable[..., Any] | None
    """What replaces `forward`, if anything does."""
    parameters: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()
    """The functions beside the class whose work we do too."""
    torch_functions: tuple[str, ...] = ()
    """Those of `torch.nn.functional`."""


_KINDS = {
    "linear": _Kind(_modules.linear_forward, ("weight", "bias"), torch_functions=("linear",)),
    "norm": _Kind(_modules.norm_forward, ("weight",)),
    "activation": _Kind(None, torch_functions=("silu",)),
    "gated MLP": _Kind(_modules.mlp_forward),
    "rotary": _Kind(_rope.rotary_forward),
    "attention": _Kind(
        _modules.attention_forward,
        helpers=("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv"),
        torch_functions=("scaled_dot_product_attention",),
    ),
    "decoder layer": _Kind(_modules.layer_forward),
}
_KINDS_BY_CLASS_SUFFIX = {
    "RMSNorm": "norm",
    "MLP": "gated MLP",
    "RotaryEmbedding": "rotary",
    "Attention": "attention",
    "DecoderLayer": "decoder layer",
}
# Children are checked in this order, so the likeliest to have an adapter come first.
_KINDS_BY_CHILD_NAME = {
    "self_attn": "attention",
    "mlp": "gated MLP",
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "linear"),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "linear"),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"), "norm"),
    "act_fn": "activation",
}


def kind_of(module: nn.Module) -> str | None:
    """The kind that `module` looks like, if it is one that we replace."""
    if isinstance(module, nn.Linear):
        return "linear"
    name = type(module).__name__
    return next((kind for end, kind in _KINDS_BY_CLASS_SUFFIX.items() if name.endswith(end)), None)


def _learn(cls: type[nn.Module], kind: str) -> str | None:
    """Enters a stock class in `_stock.CLASSES`, or names the function of it that is patched."""
    traits, source = _KINDS[kind], sys.modules[cls.__module__]
    pins = (
        _stock.pin(cls, "forward"),
        *(_stock.pin(source, name) for name in traits.helpers),
        *(_stock.pin(nn.functional, name) for name in traits.torch_functions),
    )
    for owner, name, function in pins:
        if function is None:
            return f"{owner.__name__}.{name} is patched"
    if cls not in _stock.CLASSES:
        used = inspect.unwrap(cls.forward).__code__.co_names
        accelerated = traits.accelerated
        _stock.CLASSES[cls] = _stock.StockClass(
            kind=kind,
            pins=(*pins, (cls, "__call__", _stock.CALL)),
            children={name: each for name, each in _KINDS_BY_CHILD_NAME.items() if name in used},
            parameters=traits.parameters,
            source=source,
            forward=_replace.make_forward(cls, pins, accelerated) if accelerated else cls.forward,
        )
    return None


def reason_to_skip(module: nn.Module, kind: str) -> str | None:
    """Why `module` must be left alone. Without a reason, it is ready for `_replace.replace`."""
    cls = type(module)
    if cls is not nn.Linear and cls.__module__ not in _SOURCES:
        return f"{cls.__name__} is not a stock module"
    if "forward" in vars(module):
        return "its forward is already replaced, as offloading does"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter or parameter.dtype not in _operands.DTYPES:
            return "its weights are quantized or sharded"
    if kind == "gated MLP":
        activation = type(getattr(module, "act_fn", None))
        if activation not in (SiLUActivation, nn.SiLU):
            return f"its activation is {activation.__name__}"
        if reason := _learn(activation, "activation"):
            return reason
    return _learn(cls, kind)
