"""What replaces the `forward` of a product or a convolution."""

from typing import Any

import torch
from torch import Tensor

from infini.ops import functional
from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers._operands import are_supported, is_block_fp8


# Eager decode is bound by Python, so the most frequent calls skip `functional` and allocate here.
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = input.new_empty(*input.shape[:-1], weight.shape[0])
    TORCH.run("linear", input, weight, bias, out)
    return out


def _weight_and_bias(module: Any, input: Tensor) -> tuple[Tensor, Tensor | None] | None:
    parameters = module._parameters
    weight, bias = parameters.get("weight"), parameters.get("bias", False)  # Missing is not `None`.
    return (weight, bias) if weight is not None and are_supported(input, weight, bias) else None


def linear(self: Any, input: Tensor) -> Tensor | None:
    parameters = _weight_and_bias(self, input)
    return None if parameters is None else _linear(input, *parameters)


def transposed_linear(self: Any, input: Tensor) -> Tensor | None:
    parameters = _weight_and_bias(self, input)
    return None if parameters is None else _linear(input, parameters[0].T, parameters[1])


def fp8_linear(self: Any, input: Tensor) -> Tensor | None:
    """As the kernels of `transformers` do, it rounds the input to fp8 in groups of 128."""
    weight, scales, bias = self.weight, self.weight_scale_inv, self.bias
    if not (are_supported(input, bias) and is_block_fp8(self, weight, scales)):
        return None
    if input.dtype == torch.float32 or self.activation_scale is not None:
        return None
    rows, row_scales = functional.scaled_quant(
        input.reshape(-1, input.shape[-1]), granularity="group"
    )
    out = functional.cutlass_scaled_mm(rows, weight.T, row_scales, scales.T, input.dtype, bias)
    return out.view(*input.shape[:-1], weight.shape[0])  # type: ignore[no-any-return]


def convolution(self: Any, input: Tensor) -> Tensor | None:
    parameters = _weight_and_bias(self, input)
    if parameters is None or self.padding_mode != "zeros":
        return None
    rank = parameters[0].dim() - 2
    # PyTorch hands on a layout with the channels last, and its caller may count on that.
    if rank > 1 and not (input.is_contiguous() and parameters[0].is_contiguous()):
        return None
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[rank - 1]
    out: Tensor = convolve(
        input, *parameters, self.stride, self.padding, self.dilation, self.groups
    )
    return out
