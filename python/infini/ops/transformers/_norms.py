"""What replaces the `forward` of each norm. They differ in where they keep their settings, and in
whether a weight of another dtype changes that of the result."""

from typing import Any

import torch
from torch import Tensor

from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers._operands import DTYPES, TYPES, are_supported

_GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def _fits(input: Tensor, weight: Any) -> bool:
    """Whether `weight` is a plain float vector for the rows of `input`."""
    return type(weight) in TYPES and weight.dtype in DTYPES and weight.shape == input.shape[-1:]


def _rms(input: Tensor, weight: Tensor | None, eps: float, weight_bias: float = 0.0) -> Tensor:
    out = torch.empty_like(input)
    TORCH.run("rms_norm", input, weight, eps, weight_bias, out)
    return out


def _in_one_dtype(module: Any, input: Tensor, eps: float) -> Tensor | None:
    weight = module._parameters.get("weight")
    if not (are_supported(input, weight) and _fits(input, weight)):
        return None
    out = torch.empty_like(input)
    TORCH.run("rms_norm", input, weight, eps, out)
    return out


def _in_fp32(module: Any, input: Tensor, eps: float, weight_bias: float = 0.0) -> Tensor | None:
    weight = module._parameters.get("weight")
    is_ours = are_supported(input) and _fits(input, weight)
    return _rms(input, weight, eps, weight_bias) if is_ours else None


def llama(self: Any, input: Tensor) -> Tensor | None:
    return _in_one_dtype(self, input, self.variance_epsilon)


def llama4(self: Any, input: Tensor) -> Tensor | None:
    return _in_one_dtype(self, input, self.eps)


def in_fp32(self: Any, input: Tensor) -> Tensor | None:
    return _in_fp32(self, input, self.variance_epsilon)


def gemma(self: Any, input: Tensor) -> Tensor | None:
    return _in_fp32(self, input, self.eps, weight_bias=1.0)


def weightless(self: Any, input: Tensor) -> Tensor | None:
    return _rms(input, None, self.eps) if are_supported(input) else None


def gemma4(self: Any, input: Tensor) -> Tensor | None:
    return _in_fp32(self, input, self.eps) if self.with_scale else weightless(self, input)


def gated(self: Any, input: Tensor, gate: Tensor) -> Tensor | None:
    weight, activation = self._parameters.get("weight"), _GATES.get(self.activation)
    if not (activation and are_supported(input, gate) and _fits(input, weight)):
        return None
    if gate.shape != input.shape:
        return None
    out = torch.empty_like(input)
    TORCH.run("rms_norm_gated", input, gate, weight, self.variance_epsilon, activation, out)
    return out


def cohere(self: Any, input: Tensor) -> Tensor | None:
    weight = self._parameters.get("weight")
    if not (are_supported(input) and _fits(input, weight)):
        return None
    out = torch.empty_like(input)
    TORCH.run("layer_norm", input, weight, None, self.variance_epsilon, out)
    return out


def _torch_parameters(module: Any, input: Tensor, *names: str) -> list[Tensor | None] | None:
    """Those of one of PyTorch's norms, if it is over the last dimension alone."""
    parameters = [module._parameters.get(name, False) for name in names]  # Missing is not `None`.
    is_ours = (
        are_supported(input, *parameters)
        and tuple(module.normalized_shape) == tuple(input.shape[-1:])
        # On a GPU, autocast makes their results fp32.
        and not torch._C._is_any_autocast_enabled()
    )
    return parameters if is_ours else None


def torch_layer_norm(self: Any, input: Tensor) -> Tensor | None:
    if (parameters := _torch_parameters(self, input, "weight", "bias")) is None:
        return None
    out = input.new_empty(input.shape)
    TORCH.run("layer_norm", input, *parameters, self.eps, out)
    return out


def torch_rms_norm(self: Any, input: Tensor) -> Tensor | None:
    # Without an `eps`, PyTorch's default depends on its version.
    if self.eps is None or (parameters := _torch_parameters(self, input, "weight")) is None:
        return None
    return _rms(input.contiguous(), parameters[0], self.eps)
