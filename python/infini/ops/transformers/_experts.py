"""A module of experts as one call, and the experts implementation that `transformers` knows as
"infini". Any model may ask for that, and gets "grouped_mm" for experts that we do not compute."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _activations, _stock
from infini.ops.transformers._attention import NAME
from infini.ops.transformers._operands import are_supported, is_block_fp8

WEIGHTS = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")
_STOCK_GATE = _stock.pin(moe, "_default_apply_gate")[2]
_STOCK_IMPLEMENTATIONS = [
    _stock.pin(moe, f"{name}_experts_forward")[2] for name in ("batched_mm", "grouped_mm")
]


def has_plain_activation(module: Any) -> bool:
    return _stock.is_plain(module._modules.get("act_fn"), "activation", torch.float32)


def has_stock_implementation(module: Any) -> bool:
    """Another one is the user's choice, and may compute anything."""
    name = module.config._experts_implementation
    function = moe.ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None:
        return name in (None, "eager")
    return function is implementation or function in _STOCK_IMPLEMENTATIONS


def is_stock(module: Any) -> bool:
    """Whether each expert is `down(act(gate(x)) * up(x))`, and nobody is watching its parts."""
    if module._parameters.get("down_proj", False) is None:  # Quantized: its class has no gate.
        return has_plain_activation(module)
    return (
        getattr(module, "has_gate", True)  # transformers 5.0 lacks these two.
        and getattr(module, "is_concatenated", True)
        and not (module.has_bias or module.is_transposed)
        and _stock.is_method(module._apply_gate, _STOCK_GATE)
        and has_plain_activation(module)
        and has_stock_implementation(module)
    )


def can_run(module: Any, input: Tensor) -> bool:
    w1, w2 = (module._parameters.get(name) for name in WEIGHTS)
    return w1 is not None and w2 is not None and are_supported(input, w1, w2) and is_stock(module)


def _matrices(module: Any) -> tuple[Tensor, Tensor, str]:
    """The two weights and their format."""
    parameters = module._parameters
    if parameters["gate_up_proj"] is not None:
        return parameters["gate_up_proj"], parameters["down_proj"], ""
    buffers = module._buffers
    return buffers["packed_gate_up_proj"], buffers["packed_down_proj"], module.format


def arguments(
    module: Any,
    input: Tensor,
    weights: Tensor,
    ids: Tensor,
    scales: tuple[Tensor | None, ...] = (None, None),
) -> tuple[Any, ...]:
    """Those of `fused_experts`, up to `out`."""
    w1, w2, format = _matrices(module)
    activation = _activations.NAMES[type(module._modules["act_fn"])]
    return input, w1, w2, weights, ids, *[None] * 3, *scales, activation, [], format, format, False


def _clamped_arguments(module: Any, input: Tensor, weights: Tensor, ids: Tensor) -> tuple[Any, ...]:
    w1, w2, format = _matrices(module)
    if not format:
        w1, w2 = w1.mT, w2.mT
    biases = [getattr(module, name).to(input.dtype) for name in _BIASES]
    options = "swigluoai", [float(module.limit), float(module.alpha), 1.0], format, format, False
    return input, w1, w2, weights, ids, None, *biases, None, None, *options


def _run(
    make_arguments: Callable[..., tuple[Any, ...]],
    module: Any,
    input: Tensor,
    ids: Tensor,
    weights: Tensor,
    *others: Any,
) -> Tensor:
    # To `transformers`, an id past the last is an expert on another rank.
    ids = ids.masked_fill(ids >= module.num_experts, -1)
    out = input.new_empty(input.shape)
    TORCH.run("fused_experts", *make_arguments(module, input, weights.float(), ids, *others), out)
    return out


def run(module: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return _run(arguments, module, input, ids, weights)


def run_clamped(module: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return _run(_clamped_arguments, module, input, ids, weights)


def clamped_forward(self: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    """The experts of gpt-oss, whose weights are transposed and have biases."""
    parameters = [self._parameters.get(name) for name in (*WEIGHTS, *_BIASES)]
    if any(each is None for each in parameters) or not are_supported(input, *parameters):
        return None
    # Our tensor-core kernels need contiguous rows, and the general one would lose to PyTorch's.
    if input.is_cuda and input.dtype != torch.float32 and parameters[0].stride(1) != 1:
        return None
    return run_clamped(self, input, ids, weights) if has_stock_implementation(self) else None


def _has_stock_fp8_implementation(module: Any) -> bool:
    name, source = module.config._experts_implementation, _stock.CLASSES[type(module)].source
    stock = getattr(source, f"fp8_{name}_experts_forward", None)
    return source.ALL_FP8_EXPERTS_FUNCTIONS.get(name) is stock


def fp8_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor | None:
    """The experts that `transformers` makes of a checkpoint in block fp8."""
    if not (self.has_gate and self.swiglu_alpha is None and self.limit is None):
        return None
    scales = self.gate_up_proj_scale_inv, self.down_proj_scale_inv
    is_ours = (
        are_supported(hidden_states)
        and hidden_states.dtype != torch.float32
        and self.activation_scheme == "dynamic"
        and is_block_fp8(self, self.gate_up_proj, scales[0])
        and is_block_fp8(self, self.down_proj, scales[1])
        and has_plain_activation(self)
        and _has_stock_fp8_implementation(self)
    )
    if not is_ours:
        return None
    return _run(arguments, self, hidden_states, top_k_index, top_k_weights, scales)


def implementation(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    compute = run if can_run(module, hidden_states) else moe.grouped_mm_experts_forward
    return compute(module, hidden_states, top_k_index, top_k_weights)


moe.ExpertsInterface.register(NAME, implementation)
