"""A module of experts as one call, and the experts implementation that `transformers` knows as
"infini". Any model may ask for that, and gets "grouped_mm" for experts that we do not compute."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _stock
from infini.ops.transformers._attention import NAME
from infini.ops.transformers._operands import are_supported

WEIGHTS = ("gate_up_proj", "down_proj")
_STOCK_GATE = _stock.pin(moe, "_default_apply_gate")[2]
_STOCK_IMPLEMENTATIONS = [
    _stock.pin(moe, f"{name}_experts_forward")[2] for name in ("batched_mm", "grouped_mm")
]


def has_plain_activation(module: Any) -> bool:
    return _stock.is_plain(module._modules.get("act_fn"), "activation", torch.float32)


def _has_stock_implementation(module: Any) -> bool:
    """Another one is the user's choice, and may compute anything."""
    name = module.config._experts_implementation
    function = moe.ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None:
        return name in (None, "eager")
    return function is implementation or function in _STOCK_IMPLEMENTATIONS


def is_stock(module: Any) -> bool:
    """Whether each expert is `down(silu(gate(x)) * up(x))`, and nobody is watching its parts."""
    if module._parameters.get("down_proj", False) is None:  # Quantized: its class has no gate.
        return has_plain_activation(module)
    return (
        getattr(module, "has_gate", True)  # transformers 5.0 lacks these two.
        and getattr(module, "is_concatenated", True)
        and not (module.has_bias or module.is_transposed)
        and getattr(module._apply_gate, "__func__", None) is _STOCK_GATE
        and has_plain_activation(module)
        and _has_stock_implementation(module)
    )


def can_run(module: Any, input: Tensor) -> bool:
    w1, w2 = (module._parameters.get(name) for name in WEIGHTS)
    return w1 is not None and w2 is not None and are_supported(input, w1, w2) and is_stock(module)


def arguments(module: Any, input: Tensor, weights: Tensor, ids: Tensor) -> tuple[Any, ...]:
    """Those of `fused_experts`, up to `out`."""
    parameters, format = module._parameters, ""
    w1, w2 = parameters["gate_up_proj"], parameters["down_proj"]
    if w1 is None:
        buffers, format = module._buffers, module.format
        w1, w2 = buffers["packed_gate_up_proj"], buffers["packed_down_proj"]
    return input, w1, w2, weights, ids, *[None] * 5, "silu", [], format, format, False


def run(module: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    # To `transformers`, an id past the last is an expert on another rank.
    ids = ids.masked_fill(ids >= module.num_experts, -1)
    out = input.new_empty(input.shape)
    TORCH.run("fused_experts", *arguments(module, input, weights.float(), ids), out)
    return out


def implementation(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    compute = run if can_run(module, hidden_states) else moe.grouped_mm_experts_forward
    return compute(module, hidden_states, top_k_index, top_k_weights)


moe.ExpertsInterface.register(NAME, implementation)
