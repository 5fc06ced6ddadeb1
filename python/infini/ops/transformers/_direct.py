"""The work of plain modules as direct calls of operators, for when nothing would notice that the
modules are not called. Eager decode is bound by Python, and modules cost more of it than operators
do. A compiled step gains too: the residuals join the products, and more of the launches overlap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import infini.ops
from infini.ops._frameworks.torch import is_watched
from infini.ops.transformers import _activations, _attention, _cache, _experts, _rope, _stock


def _operators() -> Any:
    return torch.ops.infini if is_watched() else infini.ops


def _norm(ops: Any, module: Any, input: Tensor, out: Tensor) -> None:
    ops.rms_norm(input, module._parameters["weight"], module.variance_epsilon, out)


def _project(ops: Any, module: Any, input: Tensor, out: Tensor) -> None:
    parameters = module._parameters
    weight, bias = parameters["weight"], parameters["bias"]
    if weight is None:
        packed = module._buffers["packed"]
        ops.quantized_linear(input, packed, bias, None, module.format, False, "", [], out)
    else:
        ops.linear(input, weight, bias, out)


def _project_and_add(
    ops: Any, module: Any, input: Tensor, residual: Tensor, factor: float, out: Tensor
) -> None:
    parameters = module._parameters
    weight = parameters["weight"]
    if weight is not None and parameters["bias"] is None and factor == 1:
        ops.linear(input, weight, residual, out)
    else:
        _project(ops, module, input, out)
        ops.add(residual, out, factor, out)


def _width(module: Any) -> int:
    weight = module._parameters["weight"]
    width: int = module.out_features if weight is None else weight.shape[0]
    return width


def _attention_buffers(input: Tensor, width: int, dim: int) -> tuple[Tensor, ...]:
    """The query and the output: flat, and as `[batch, heads, tokens, dim]`."""
    batch, length, _ = input.shape
    query, out = input.new_empty(batch, length, width), input.new_empty(batch, length, width)
    heads_first = (batch, width // dim, length, dim), (length * width, dim, width, 1)
    return query, out, query.as_strided(*heads_first), out.as_strided(*heads_first)


def _mlp_buffers(input: Tensor, width: int) -> tuple[Tensor, ...]:
    """The gate and up projections, joined and apart, and their gated product."""
    tokens = input.shape[:-1]
    joined = input.new_empty(*tokens, 2 * width)
    return joined, *joined.chunk(2, -1), input.new_empty(*tokens, width)


def _routing_buffers(input: Tensor, experts: int, top_k: int) -> tuple[Tensor, ...]:
    """The logits, and the three results of `topk_softmax`."""
    choices = len(input), top_k
    weights = input.new_empty(choices, dtype=torch.float32)
    ids, sources = (input.new_empty(choices, dtype=torch.int32) for _ in range(2))
    return input.new_empty(len(input), experts), weights, ids, sources


def _residual_buffer(input: Tensor) -> tuple[Tensor, ...]:
    return (torch.empty_like(input),)


def _buffers(
    ops: Any,
    scratch: _rope.Scratch | None,
    make: Callable[..., tuple[Tensor, ...]],
    input: Tensor,
    *sizes: int,
) -> tuple[Tensor, ...]:
    """What `make` gives, or gave an earlier layer of this step: a tensor costs as much Python as an
    operator does. No code but ours may see these."""
    if scratch is None or ops is not infini.ops:
        return make(input, *sizes)
    if (buffers := scratch.get(key := (make, *sizes))) is None:
        buffers = scratch[key] = make(input, *sizes)
    return buffers


def _rotate(ops: Any, attention: Any, query: Tensor, key: Tensor, rope: _rope.Table) -> None:
    """In place, after the norms of the heads if there are any."""
    children, dim = attention._modules, attention.head_dim
    rotation = rope.rows, query, key, dim, rope.cos_sin, True
    if "q_norm" not in _stock.CLASSES[type(attention)].children:
        ops.rotary_embedding(*rotation)
        return
    q_norm, k_norm = children["q_norm"], children["k_norm"]
    eps, k_weight = q_norm.variance_epsilon, k_norm._parameters["weight"]
    if k_norm.variance_epsilon != eps:
        by_head, k_weight = key.unflatten(-1, (-1, dim)), None
        _norm(ops, k_norm, by_head, by_head)
    ops.rotary_embedding(*rotation, 0, False, q_norm._parameters["weight"], k_weight, eps)


def _attend(
    ops: Any,
    attention: Any,
    input: Tensor,
    rope: _rope.Table,
    mask: Tensor | None,
    cache: Any,
    is_causal: bool | None,
) -> Tensor:
    """Attention up to its output projection."""
    children, dim = attention._modules, attention.head_dim
    batch, length, _ = input.shape
    width, kv_width = _width(children["q_proj"]), _width(children["k_proj"])
    query, out, query_heads, out_heads = _buffers(
        ops, rope.scratch, _attention_buffers, input, width, dim
    )
    # A tracer could not follow the views into a buffer that outlives its graph.
    growing = _cache.growable_layer(cache, attention.layer_idx) if ops is infini.ops else None
    if growing is None:
        key, value = (input.new_empty(batch, length, kv_width) for _ in "kv")
    else:
        key, value = _cache.grow(growing, input, kv_width // dim, dim)

    _project(ops, children["q_proj"], input, query)
    _project(ops, children["k_proj"], input, key)
    _project(ops, children["v_proj"], input, value)
    _rotate(ops, attention, query, key, rope)

    if growing is None:
        key, value = (x.view(batch, length, -1, dim).transpose(1, 2) for x in (key, value))
        if cache is not None:
            key, value = cache.update(key, value, attention.layer_idx)
    else:
        key, value = growing.keys, growing.values
    causal = _attention.needs_causal_flag(attention, is_causal, mask, length)
    ops.scaled_dot_product_attention(
        query_heads, key, value, mask, 0.0, causal, attention.scaling, True, out_heads
    )
    return out


def _gate(ops: Any, mlp: Any, input: Tensor, scratch: _rope.Scratch | None) -> Tensor:
    """A gated MLP up to its down projection."""
    children = mlp._modules
    width = _width(children["gate_proj"])
    joined, gate, up, out = _buffers(ops, scratch, _mlp_buffers, input, width)
    _project(ops, children["gate_proj"], input, gate)
    _project(ops, children["up_proj"], input, up)
    if (activation := _activations.NAMES[type(children["act_fn"])]) == "silu":
        ops.silu_and_mul(joined, out)
    else:
        ops.act_and_mul(joined, activation, [], out)
    return out


def _mix(ops: Any, mlp: Any, input: Tensor, scratch: _rope.Scratch | None) -> Tensor:
    """A sparse MLP: its router, then its experts."""
    children, tokens = mlp._modules, input.reshape(-1, input.shape[-1])
    router = children["gate" if "gate" in _stock.CLASSES[type(mlp)].children else "router"]
    weight = router._parameters["weight"]
    logits, weights, ids, sources = _buffers(
        ops, scratch, _routing_buffers, tokens, weight.shape[0], router.top_k
    )
    renormalize = (
        "norm_topk_prob" not in _stock.CLASSES[type(router)].names or router.norm_topk_prob
    )
    ops.linear(tokens, weight, None, logits)
    ops.topk_softmax(logits, None, None, bool(renormalize), weights, ids, sources)
    out = tokens.new_empty(tokens.shape)
    ops.fused_experts(*_experts.arguments(children["experts"], tokens, weights, ids), out)
    return out.view(input.shape)


def _projected(ops: Any, module: Any, input: Tensor) -> Tensor:
    out = input.new_empty(*input.shape[:-1], _width(module))
    _project(ops, module, input, out)
    return out


def mlp(module: Any, input: Tensor) -> Tensor:
    ops = _operators()
    return _projected(ops, module._modules["down_proj"], _gate(ops, module, input, None))


def sparse_mlp(module: Any, input: Tensor) -> Tensor:
    return _mix(_operators(), module, input, None)


def mlp_of(layer: Any) -> Any:
    has_mlp = "mlp" in _stock.CLASSES[type(layer)].children
    return layer._modules["mlp" if has_mlp else "block_sparse_moe"]


def attention(
    module: Any,
    input: Tensor,
    rope: _rope.Table,
    mask: Tensor | None,
    cache: Any,
    is_causal: bool | None,
) -> Tensor:
    ops = _operators()
    attended = _attend(ops, module, input, rope, mask, cache, is_causal)
    return _projected(ops, module._modules["o_proj"], attended)


def decoder_layer(
    module: Any,
    input: Tensor,
    rope: _rope.Table,
    mask: Tensor | None,
    cache: Any,
    is_causal: bool | None,
) -> Tensor:
    ops, children = _operators(), module._modules
    self_attn, mlp = children["self_attn"], mlp_of(module)
    has_factor = "residual_multiplier" in _stock.CLASSES[type(module)].names
    factor = module.residual_multiplier if has_factor else 1
    out = torch.empty_like(input)
    (residual,) = _buffers(ops, rope.scratch, _residual_buffer, input)
    _norm(ops, children["input_layernorm"], input, out)
    attended = _attend(ops, self_attn, out, rope, mask, cache, is_causal)
    _project_and_add(ops, self_attn._modules["o_proj"], attended, input, factor, residual)
    _norm(ops, children["post_attention_layernorm"], residual, out)
    if "experts" in _stock.CLASSES[type(mlp)].children:
        ops.add(residual, _mix(ops, mlp, out, rope.scratch), factor, out)
    else:
        gated = _gate(ops, mlp, out, rope.scratch)
        _project_and_add(ops, mlp._modules["down_proj"], gated, residual, factor, out)
    return out
