"""8-bit weights times activations that are rounded to 8 bits (W8A8).

The weight and its scales stay as vLLM's own kernels keep them, since some models read them.
"""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import (
    CutlassInt8ScaledMMLinearKernel,
    FP8ScaledMMLinearKernel,
    FP8ScaledMMLinearLayerConfig,
    Int8ScaledMMLinearLayerConfig,
)
from vllm.platforms import current_platform

from infini.ops import functional
from infini.ops._limits import FP8_BLOCK
from infini.ops.vllm import _report
from infini.ops.vllm._quantized.base import HOPPER, Verdict, runs_here, takes_layer, weight_scales

_ROW_ALIGNMENT = 16  # A GPU's fast kernels need it. vLLM's pad what lacks it.


def _why_not_result(dtype: torch.dtype) -> str | None:
    if dtype in (torch.float16, torch.bfloat16):
        return None
    return f"the model's dtype must be fp16 or bf16, got {dtype}"


class _ScaledKernel:
    part: str

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        _report.ours(self.part)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return runs_here(HOPPER)

    def right_factor(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, str]:
        """The `[K, N]` weight, its scales, and which activations share a scale."""
        return layer.weight, layer.weight_scale.view(1, -1), "token"

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        b, scale_b, granularity = self.right_factor(layer)
        static, bound = getattr(layer, "input_scale", None), getattr(layer, "input_scale_ub", None)
        # Quantizing comes before any reshaping, so that it fuses with whatever made `x`.
        a, scale_a = functional.scaled_quant(
            x, static, bound, dtype=b.dtype, granularity=granularity
        )
        if x.ndim != 2:
            a = a.view(-1, a.shape[-1])
            scale_a = scale_a.view(-1, scale_a.shape[-1]) if static is None else static
        out: torch.Tensor = functional.cutlass_scaled_mm(a, b, scale_a, scale_b, x.dtype, bias)
        return out if x.ndim == 2 else out.view(*x.shape[:-1], b.shape[1])


class InfiniScaledInt8Kernel(_ScaledKernel, CutlassInt8ScaledMMLinearKernel):
    """Its base class lays out the weight and the scales."""

    part = "int8 W8A8 products"

    @classmethod
    def can_implement(cls, c: Int8ScaledMMLinearLayerConfig) -> Verdict:
        if not c.input_symmetric:
            return takes_layer("activations must have no zero points")
        return takes_layer(_why_not_result(get_current_vllm_config().model_config.dtype))


class InfiniScaledFp8Kernel(_ScaledKernel, FP8ScaledMMLinearKernel):
    part = "fp8 W8A8 products"

    @classmethod
    def can_implement(cls, c: FP8ScaledMMLinearLayerConfig) -> Verdict:
        if not current_platform.is_cpu() and any(size % _ROW_ALIGNMENT for size in c.weight_shape):
            shape = list(c.weight_shape)
            return takes_layer(
                f"a weight's sizes must be multiples of {_ROW_ALIGNMENT}, got {shape}"
            )
        return takes_layer(_why_not_result(c.input_dtype))

    def apply_scaled_mm(self, **arguments: object) -> torch.Tensor:
        raise NotImplementedError("only the base class's apply_weights calls this")


class InfiniScaledBlockFp8Kernel(InfiniScaledFp8Kernel):
    @classmethod
    def can_implement(cls, c: FP8ScaledMMLinearLayerConfig) -> Verdict:
        block = list(c.weight_quant_key.scale.group_shape)
        if block != [FP8_BLOCK, FP8_BLOCK]:
            return takes_layer(f"a block must be [{FP8_BLOCK}, {FP8_BLOCK}], got {block}")
        # DeepSeek-V4, whose config alone has this property.
        if hasattr(type(get_current_vllm_config().quant_config), "is_scale_e8m0"):
            return takes_layer("this model reads its weights in DeepGEMM's layout")
        return super().can_implement(c)

    def right_factor(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, str]:
        return layer.weight.T, weight_scales(layer).T, "group"
