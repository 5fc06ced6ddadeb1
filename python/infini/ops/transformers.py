"""Our operators inside a loaded `transformers` model.

    from infini.ops.transformers import accelerate
    print(accelerate(model))

Attention goes in through `AttentionInterface`. The rest replaces the `forward` of single modules,
as `transformers` does for kernels from its hub. No class and no weight is changed, and a
replacement calls its module's children, so hooks and adapters on them keep working.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from infini import ops
from infini.ops import functional
from infini.ops._frameworks.torch import TORCH

__all__ = ["Acceleration", "accelerate"]

_ATTENTION_NAME = "infini"
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # `sdpa_mask` gives no mask where causality from the top left, or one query, makes it needless.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    out = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, causal, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


AttentionInterface.register(_ATTENTION_NAME, _attention)
AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)


# Eager decode is bound by Python, so the most frequent calls skip `functional` and allocate here.
def _linear_forward(self: Any, input: Tensor) -> Tensor:
    weight = self.weight
    out = input.new_empty(*input.shape[:-1], weight.shape[0])
    TORCH.run("linear", input, weight, self.bias, out)
    return out


def _norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    out = torch.empty_like(hidden_states)
    TORCH.run("rms_norm", hidden_states, self.weight, self.variance_epsilon, out)
    return out


def _mlp_forward(self: Any, x: Tensor) -> Any:
    gate, up = self.gate_proj(x), self.up_proj(x)
    gated = torch.empty_like(gate)
    TORCH.run("silu", gate, gated)
    TORCH.run("mul", gated, up, gated)
    return self.down_proj(gated)


def _rope_table_forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The model's own cosines and sines, whatever its rope type, as a table of a row a token."""
    cos, sin = type(self).forward(self, x, position_ids)
    batch, length, head_dim = cos.shape
    table = torch.cat([cos[..., : head_dim // 2], sin[..., : head_dim // 2]], dim=-1)
    rows = torch.arange(batch * length, device=x.device).view(batch, length)
    return table.view(-1, head_dim), rows.expand(x.shape[0], length)


def _rotary_attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    batch, length, _ = hidden_states.shape
    by_head = (batch, length, -1, self.head_dim)
    query = self.q_proj(hidden_states).view(by_head)
    key = self.k_proj(hidden_states).view(by_head)
    value = self.v_proj(hidden_states).view(by_head)
    if "q_norm" in self._modules:
        query, key = self.q_norm(query), self.k_norm(key)
    table, rows = position_embeddings
    functional.rotary_embedding(rows, query, key, self.head_dim, table, True)

    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if past_key_values is not None:
        key, value = past_key_values.update(key, value, self.layer_idx)
    if (implementation := self.config._attn_implementation) != _ATTENTION_NAME:
        raise RuntimeError(
            f"the attention of an accelerated model was changed to {implementation!r}: "
            "undo the acceleration first"
        )
    dropout = self.attention_dropout if self.training else 0.0
    out, weights = _attention(
        self, query, key, value, attention_mask, dropout, self.scaling, **kwargs
    )
    return self.o_proj(out.reshape(batch, length, -1)), weights


_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": _linear_forward,
    "norm": _norm_forward,
    "gated MLP": _mlp_forward,
    "rotary": _rope_table_forward,
    "attention": _rotary_attention_forward,
}
_KINDS_BY_CLASS_SUFFIX = {
    "RMSNorm": "norm",
    "MLP": "gated MLP",
    "RotaryEmbedding": "rotary",
    "Attention": "attention",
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
    _modules: list[nn.Module] = field(repr=False)

    def undo(self) -> None:
        """Gives the model its own code back."""
        if self._model is None:
            return
        for module in self._modules:
            del module.forward
        self._model.set_attn_implementation(self._previous_attention)
        self._model, self._modules = None, []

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
        if getattr(vars(module).get("forward"), "__func__", None) in _FORWARDS.values():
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
    model.set_attn_implementation(_ATTENTION_NAME)
    for name, kind in replaced.items():
        modules[name].forward = MethodType(_FORWARDS[kind], modules[name])
    return Acceleration(
        replaced, skipped, model, previous_attention, [modules[name] for name in replaced]
    )
