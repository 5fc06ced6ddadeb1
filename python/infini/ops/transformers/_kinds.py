"""The kinds of module that we recognize, and what stands in for each."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers.activations import SiLUActivation

from infini.ops.transformers import _experts, _modules, _operands, _replace, _rope, _stock

MODEL_TYPES = (
    "granite",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
_SOURCES = [f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES]


class _Kind(NamedTuple):
    accelerated: Callable[..., Any] | None
    """What replaces `forward`, if anything does."""
    parameters: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()
    """The functions beside the class whose work we do too."""
    torch_functions: tuple[str, ...] = ()
    """Those of `torch.nn.functional`."""
    stands_for: str | None = None
    """The kind whose place it may take in a parent."""
    needs: tuple[str, ...] = ()
    """What its `forward` reads, unless this version of `transformers` builds it in another way."""


_KINDS = {
    "linear": _Kind(_modules.linear_forward, ("weight", "bias"), torch_functions=("linear",)),
    "norm": _Kind(_modules.norm_forward, ("weight",)),
    "activation": _Kind(None, torch_functions=("silu",)),
    "gated MLP": _Kind(_modules.mlp_forward),
    "router": _Kind(None, ("weight",), torch_functions=("linear", "softmax")),
    "experts": _Kind(
        _modules.experts_forward,
        _experts.WEIGHTS,
        torch_functions=("linear",),
        needs=_experts.WEIGHTS,
    ),
    "sparse MLP": _Kind(_modules.sparse_mlp_forward, stands_for="gated MLP", needs=("experts",)),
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
    "Experts": "experts",
    "MoeBlock": "sparse MLP",
    "MoE": "sparse MLP",
    "RotaryEmbedding": "rotary",
    "Attention": "attention",
    "DecoderLayer": "decoder layer",
}
# Children are checked in this order, so the likeliest to have an adapter come first.
_KINDS_BY_CHILD_NAME = {
    "self_attn": "attention",
    **dict.fromkeys(("mlp", "block_sparse_moe"), "gated MLP"),
    **dict.fromkeys(("gate", "router"), "router"),
    "experts": "experts",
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
        used = frozenset(inspect.unwrap(cls.forward).__code__.co_names)
        if not used.issuperset(traits.needs):
            return f"{cls.__name__} is not built as we know it"
        children = used.difference(traits.parameters)
        accelerated = traits.accelerated
        _stock.CLASSES[cls] = _stock.StockClass(
            kind=traits.stands_for or kind,
            pins=(*pins, (cls, "__call__", _stock.CALL)),
            children={
                name: each for name, each in _KINDS_BY_CHILD_NAME.items() if name in children
            },
            parameters=traits.parameters,
            names=used,
            source=source,
            forward=_replace.make_forward(cls, pins, accelerated) if accelerated else cls.forward,
        )
    return None


# The experts implementation "infini" asks about them too, in models that we never see.
_ACTIVATIONS = SiLUActivation, nn.SiLU
for _activation in _ACTIVATIONS:
    _learn(_activation, "activation")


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
    if kind in ("gated MLP", "experts"):
        activation = type(getattr(module, "act_fn", None))
        if activation not in _ACTIVATIONS:
            return f"its activation is {activation.__name__}"
        if reason := _learn(activation, "activation"):
            return reason
    if kind == "sparse MLP":
        # A router is never replaced: alone, it has nothing to gain. Its parent may do its work.
        for child in module.children():
            if type(child).__name__.endswith("TopKRouter"):
                reason_to_skip(child, "router")
    return _learn(cls, kind)
