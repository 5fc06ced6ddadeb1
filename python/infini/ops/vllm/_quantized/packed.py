"""Weights of fp8, int8 or fp4, with float activations whatever the checkpoint says of those."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import (
    FP8ScaledMMLinearLayerConfig,
    Int8ScaledMMLinearKernel,
    Int8ScaledMMLinearLayerConfig,
    MarlinFP8ScaledMMLinearKernel,
    MxFp4LinearKernel,
    NvFp4LinearKernel,
)

from infini.ops._limits import FP8_BLOCK
from infini.ops.vllm import _packing
from infini.ops.vllm._quantized.base import (
    BEFORE_FP8,
    PackedKernel,
    Verdict,
    takes_layer,
    weight_scales,
)

_SCALES = ("weight_scale", "weight_scale_inv", "input_scale", "input_scale_ub")
_DUMMY_EXPONENT = 127 - 12  # With it, mxfp4 weights are as small as vLLM's dummy floats.


class InfiniPackedFp8Kernel(PackedKernel, MarlinFP8ScaledMMLinearKernel):
    """vLLM tells a kernel that repacks fp8 by Marlin's class. It then hands over the scale of each
    merged projection, and reads the weight only by multiplying with it."""

    @classmethod
    def can_implement(cls, c: FP8ScaledMMLinearLayerConfig) -> Verdict:
        columns = c.weight_quant_key.scale.group_shape.col
        if columns > 1 and columns % FP8_BLOCK:
            return takes_layer(f"a block must be a multiple of {FP8_BLOCK} wide, got {columns}")
        return True, None

    def __init__(self, c: FP8ScaledMMLinearLayerConfig, layer_param_names: list[str]) -> None:
        super().__init__(c, layer_param_names)
        self.has_blocks = c.weight_quant_key.scale.group_shape.col > 1
        self.format = "fp8_g128" if self.has_blocks else "fp8"

    def process_weights_after_loading(self, layer: Any) -> None:
        n, k = self.config.weight_shape
        weight, scales = layer.weight, weight_scales(layer).data
        if self.has_blocks:
            scales = _packing.block_scales_by_row(scales, layer.weight_block_size, n, k)
        else:
            weight = weight.T  # Without blocks, vLLM has made it `[K, N]`.
            scales = _packing.scales_by_row(scales.flatten(), layer.logical_widths)
        self.pack(layer, weight, scales, k=k, freed=_SCALES)


class InfiniPackedFp8W8A8Kernel(InfiniPackedFp8Kernel):
    """For checkpoints with fp8 activations, where no instruction multiplies those."""

    capabilities = BEFORE_FP8


class InfiniPackedInt8Kernel(PackedKernel, Int8ScaledMMLinearKernel):
    """For what the CPU's int8 product lacks: an fp32 result, and activations with zero points."""

    capabilities = range(0)  # On a GPU, vLLM has those kernels.

    @classmethod
    def can_implement(cls, c: Int8ScaledMMLinearLayerConfig) -> Verdict:
        return True, None

    def __init__(self, c: Int8ScaledMMLinearLayerConfig, layer_param_names: list[str]) -> None:
        super().__init__(c, layer_param_names)
        self.format = _packing.integer_format(8, -1, torch.float32)

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = _packing.scales_by_row(layer.weight_scale.data.flatten(), layer.logical_widths)
        scales = scales.to(_packing.scale_dtype(torch.float32))
        codes, k = _packing.int8_words(layer.weight.data), layer.weight.shape[1]
        self.pack(layer, codes, scales, k=k, freed=(*_SCALES, "input_zero_point"))


class _Fp4Kernel(PackedKernel):
    @classmethod
    def can_implement(cls, config: object) -> Verdict:
        return True, None


class InfiniMxFp4Kernel(_Fp4Kernel, MxFp4LinearKernel):
    format = "mxfp4"

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.has_dummy_weights:
            layer.weight_scale.data.fill_(_DUMMY_EXPONENT)
        k = layer.input_size_per_partition
        self.pack(layer, layer.weight, layer.weight_scale, k=k, freed=_SCALES)


class InfiniNvFp4Kernel(_Fp4Kernel, NvFp4LinearKernel):
    format = "nvfp4"

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors = layer.weight, layer.weight_scale, None, None, layer.weight_global_scale
        k = layer.input_size_per_partition
        self.pack(layer, *tensors, k=k, freed=(*_SCALES, "weight_global_scale"))
