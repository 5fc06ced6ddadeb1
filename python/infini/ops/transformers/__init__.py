"""Our operators inside a loaded `transformers` model.

    from infini.ops.transformers import accelerate
    print(accelerate(model))

Attention goes in through `AttentionInterface`. The rest replaces the `forward` of single modules,
as `transformers` does for kernels from its hub. No class and no weight is changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from infini import ops
from infini.ops.transformers import _layer, _modules

__all__ = ["Acceleration", "accelerate"]

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": _modules.linear_forward,
    "norm": _modules.norm_forward,
    "gated MLP": _modules.mlp_forward,
    "rotary": _modules.rope_table_forward,
    "attention": _modules.rotary_attention_forward,
    "decoder layer": _layer.layer_forward,
}
_KINDS_BY_CLASS_SUFFIX = {
    "RMSNorm": "norm",
    "MLP": "gated MLP",
    "RotaryEmbedding": "rotary",
    "Attention": "attention",
    "DecoderLayer": "decoder layer",
}


@dataclass
class Acceleration:
    """What `accelerate` did. Print it for a summary; as a context manager it undoes on exit."""

    replaced: dict[str, str]
    """The kind of each replaced module, by the module's name."""
    skipped: dict[str, str]
    """Why a module was left alone, by its name."""
    _model: Any = field(repr=False)
    _previous_attention: str = field(repr=False)
    _changed: list[nn.Module] = field(repr=False)

    def undo(self) -> None:
        """Gives the model its own code back."""
        if self._model is None:
            return
        for module in self._changed:
            del module.forward
        self._model.set_attn_implementation(self._previous_attention)
        self._model, self._changed = None, []

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        lines = ["replaced: " + ", ".join(f"{count} {kind}" for kind, count in counts.items())]
        reasons = Counter(self.skipped.values())
        return "\n".join(lines + [f"skipped {count}: {why}" for why, count in reasons.items()])

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _kind(module: nn.Module) -> str | None:
    if isinstance(module, nn.Linear):
        return "linear"
    name = type(module).__name__
    return next((kind for end, kind in _KINDS_BY_CLASS_SUFFIX.items() if name.endswith(end)), None)


def _reason_to_skip(module: nn.Module, kind: str, config: Any) -> str | None:
    stock = f"transformers.models.{config.model_type}.modeling_{config.model_type}"
    if type(module) is not nn.Linear and type(module).__module__ != stock:
        return f"{type(module).__name__} is not a stock module"
    if "forward" in vars(module):
        return "its forward is already replaced, as offloading does"
    if any(type(p) is not nn.Parameter or p.dtype not in _DTYPES for p in module.parameters(False)):
        return "its weights are quantized or sharded"
    if kind == "gated MLP" and config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}"
    return None


def _check(model: PreTrainedModel) -> None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _MODEL_TYPES:
        raise ValueError(
            f"accelerate: model must be of type {', '.join(_MODEL_TYPES)}, "
            f"got {model_type or type(model).__name__}"
        )
    if model.dtype not in _DTYPES:
        raise ValueError(f"accelerate: model must be fp32, fp16 or bf16, got {model.dtype}")
    if not ops.Linear.active_implementation_indices(model.device.type):
        raise ValueError(f"accelerate: model is on {model.device}, where this build has no kernels")
    for module in model.modules():
        if _modules.forward_of(module) in _FORWARDS.values():
            raise ValueError("accelerate: model is already accelerated")


def accelerate(model: PreTrainedModel) -> Acceleration:
    """Runs a Llama, Qwen2, Qwen3 or Mistral model's norms, rotary embedding, gated MLPs, products
    and attention on our kernels, for inference: a backward pass through them raises."""
    _check(model)
    modules = dict(model.named_modules())
    kinds = {name: kind for name, module in modules.items() if (kind := _kind(module))}
    skipped = {
        name: reason
        for name, kind in kinds.items()
        if (reason := _reason_to_skip(modules[name], kind, model.config))
    }
    # The rope table has our layout, so its maker and its readers change together or not at all.
    rope_users = [name for name, kind in kinds.items() if kind in ("rotary", "attention")]
    if "rotary" not in kinds.values() or skipped.keys() & rope_users:
        skipped = dict.fromkeys(rope_users, "it shares the rope table with a skipped one") | skipped

    replaced = {name: kind for name, kind in kinds.items() if name not in skipped}
    previous_attention = model.config._attn_implementation
    model.set_attn_implementation(_modules.ATTENTION_NAME)
    for name, kind in replaced.items():
        modules[name].forward = MethodType(_FORWARDS[kind], modules[name])
    return Acceleration(
        replaced, skipped, model, previous_attention, [modules[name] for name in replaced]
    )
