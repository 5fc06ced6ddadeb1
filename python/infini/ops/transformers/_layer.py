"""A whole decoder layer as a dozen direct calls, for when nothing would notice that its modules
are not called. Eager decode is bound by Python, and modules cost more of it than operators do. A
compiled step gains too: the residuals join the products, and more of the launches overlap."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

import infini.ops
from infini.ops._frameworks.torch import is_watched
from infini.ops.transformers import _cache, _modules

# By name, the `forward` that each module under a layer must have, and its number of parameters.
_EXPECTED: dict[str, tuple[Callable[..., Any], int]] = {
    "self_attn": (_modules.rotary_attention_forward, 0),
    "mlp": (_modules.mlp_forward, 0),
    **dict.fromkeys(
        ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"),
        (_modules.norm_forward, 1),
    ),
    **dict.fromkeys(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        (_modules.linear_forward, 2),
    ),
}


# This file reads `_modules` and `_parameters`, since `Module.__getattr__` costs as much as a call.
def _are_plain(modules: Mapping[str, Any]) -> bool:
    """Whether these run our code alone. Hooks, adapters and parametrizations come at any time."""
    for name, module in modules.items():
        if name not in _EXPECTED:
            continue
        forward, parameters = _EXPECTED[name]
        if (
            _modules.forward_of(module) is not forward
            or len(module._parameters) != parameters
            or module._forward_hooks
            or module._forward_pre_hooks
        ):
            return False
    return True


def _can_run_directly(layer: Any) -> bool:
    if torch.is_grad_enabled():
        return False
    children = layer._modules
    attention = children["self_attn"]
    return (
        not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and _are_plain(children)
        and _are_plain(attention._modules)
        and _are_plain(children["mlp"]._modules)
        and not (attention.training and attention.attention_dropout)
        and attention.config._attn_implementation == _modules.ATTENTION_NAME
    )


def _norm(ops: Any, module: Any, input: Tensor, out: Tensor) -> None:
    ops.rms_norm(input, module._parameters["weight"], module.variance_epsilon, out)


def _project(ops: Any, module: Any, input: Tensor, out: Tensor) -> None:
    parameters = module._parameters
    ops.linear(input, parameters["weight"], parameters["bias"], out)


def _project_and_add(ops: Any, module: Any, input: Tensor, residual: Tensor, out: Tensor) -> None:
    parameters = module._parameters
    bias = parameters["bias"]
    ops.linear(input, parameters["weight"], residual if bias is None else bias, out)
    if bias is not None:
        ops.add(out, residual, out)


def _width(module: Any) -> int:
    width: int = module._parameters["weight"].shape[0]
    return width


def _attend(
    ops: Any,
    attention: Any,
    input: Tensor,
    rope: tuple[Tensor, Tensor],
    mask: Tensor | None,
    cache: Any,
    is_causal: bool | None,
) -> Tensor:
    """Attention up to its output projection."""
    children, dim = attention._modules, attention.head_dim
    batch, length, _ = input.shape
    width, kv_width = _width(children["q_proj"]), _width(children["k_proj"])
    query, out = input.new_empty(batch, length, width), input.new_empty(batch, length, width)
    # A tracer could not follow the views into a buffer that outlives its graph.
    growing = _cache.growable_layer(cache, attention.layer_idx) if ops is infini.ops else None
    if growing is None:
        key, value = (input.new_empty(batch, length, kv_width) for _ in "kv")
    else:
        key, value = _cache.grow(growing, input, kv_width // dim, dim)

    _project(ops, children["q_proj"], input, query)
    _project(ops, children["k_proj"], input, key)
    _project(ops, children["v_proj"], input, value)
    if "q_norm" in children:
        for name, heads in (("q_norm", query), ("k_norm", key)):
            by_head = heads.view(batch, length, -1, dim)
            _norm(ops, children[name], by_head, by_head)
    table, rows = rope
    ops.rotary_embedding(rows, query, key, dim, table, True)

    if growing is None:
        key, value = (x.view(batch, length, -1, dim).transpose(1, 2) for x in (key, value))
        if cache is not None:
            key, value = cache.update(key, value, attention.layer_idx)
    else:
        key, value = growing.keys, growing.values
    heads_first = (batch, width // dim, length, dim), (length * width, dim, width, 1)
    causal = _modules.needs_causal_flag(attention, is_causal, mask, length)
    ops.scaled_dot_product_attention(
        query.as_strided(*heads_first),
        key,
        value,
        mask,
        0.0,
        causal,
        attention.scaling,
        True,
        out.as_strided(*heads_first),
    )
    return out


def _gate(ops: Any, projections: Mapping[str, Any], input: Tensor) -> Tensor:
    """A gated MLP up to its down projection."""
    batch, length, _ = input.shape
    width = _width(projections["gate_proj"])
    both, out = input.new_empty(batch, length, 2 * width), input.new_empty(batch, length, width)
    gate, up = both.chunk(2, -1)
    _project(ops, projections["gate_proj"], input, gate)
    _project(ops, projections["up_proj"], input, up)
    ops.silu_and_mul(both, out)
    return out


def layer_forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or not _can_run_directly(self):
        return type(self).forward(self, hidden_states, *args, **kwargs)
    ops = torch.ops.infini if is_watched() else infini.ops
    children = self._modules
    attention, projections = children["self_attn"], children["mlp"]._modules
    out, residual = torch.empty_like(hidden_states), torch.empty_like(hidden_states)

    _norm(ops, children["input_layernorm"], hidden_states, out)
    attended = _attend(
        ops,
        attention,
        out,
        kwargs["position_embeddings"],
        kwargs.get("attention_mask"),
        kwargs.get("past_key_values"),
        kwargs.get("is_causal"),
    )
    _project_and_add(ops, attention._modules["o_proj"], attended, hidden_states, residual)
    _norm(ops, children["post_attention_layernorm"], residual, out)
    _project_and_add(ops, projections["down_proj"], _gate(ops, projections, out), residual, out)
    return out
