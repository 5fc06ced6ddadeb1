"""What replaces the `forward` of single modules. Each calls its module's children, so hooks and
adapters on them keep working, and each can be compiled."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from infini.ops import functional
from infini.ops._frameworks.torch import TORCH

ATTENTION_NAME = "infini"


def forward_of(module: nn.Module) -> object:
    """The function behind `module.forward`."""
    forward = module.forward
    # Under `torch.compile`, `getattr` with a default does not find `__func__`.
    return forward.__func__ if isinstance(forward, MethodType) else forward


def needs_causal_flag(
    module: nn.Module, is_causal: bool | None, mask: Tensor | None, queries: int
) -> bool:
    # `sdpa_mask` gives no mask where causality from the top left, or one query, makes it needless.
    if mask is not None or queries == 1:
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def attention(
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
    causal = needs_causal_flag(module, is_causal, attention_mask, query.shape[2])
    out = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, causal, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


AttentionInterface.register(ATTENTION_NAME, attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


# Eager decode is bound by Python, so the most frequent calls skip `functional` and allocate here.
def linear_forward(self: Any, input: Tensor) -> Tensor:
    weight = self.weight
    out = input.new_empty(*input.shape[:-1], weight.shape[0])
    TORCH.run("linear", input, weight, self.bias, out)
    return out


def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    out = torch.empty_like(hidden_states)
    TORCH.run("rms_norm", hidden_states, self.weight, self.variance_epsilon, out)
    return out


def mlp_forward(self: Any, x: Tensor) -> Any:
    gate, up = self.gate_proj(x), self.up_proj(x)
    gated = torch.empty_like(gate)
    TORCH.run("silu", gate, gated)
    TORCH.run("mul", gated, up, gated)
    return self.down_proj(gated)


def rope_table_forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The model's own cosines and sines, whatever its rope type, as a table of a row a token."""
    cos, sin = type(self).forward(self, x, position_ids)
    batch, length, head_dim = cos.shape
    table = torch.cat([cos[..., : head_dim // 2], sin[..., : head_dim // 2]], dim=-1)
    rows = torch.arange(batch * length, device=x.device).view(batch, length)
    if torch.compiler.is_compiling():
        # Inductor would count again in every layer, in a kernel that our launches cannot overlap.
        counted, rows = rows, torch.empty_like(rows)
        TORCH.run("copy", counted, False, rows)
    return table.view(-1, head_dim), rows.expand(x.shape[0], length)


def rotary_attention_forward(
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
    if (implementation := self.config._attn_implementation) != ATTENTION_NAME:
        raise RuntimeError(
            f"the attention of an accelerated model was changed to {implementation!r}: "
            "undo the acceleration first"
        )
    dropout = self.attention_dropout if self.training else 0.0
    out, weights = attention(
        self, query, key, value, attention_mask, dropout, self.scaling, **kwargs
    )
    return self.o_proj(out.reshape(batch, length, -1)), weights
