"""What the kernels of quantized linear layers share."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform

from infini.ops import functional
from infini.ops.vllm import _report
from infini.ops.vllm._packing import keep_packed

# vLLM's answer to whether a kernel can run: yes, or no and why not.
Verdict = tuple[bool, str | None]

# Compute capabilities. Blackwell has instructions for these formats that only vLLM's kernels use.
AMPERE_TO_HOPPER = range(80, 100)
BEFORE_FP8 = range(80, 89)
HOPPER = range(90, 100)


def runs_here(capabilities: range) -> Verdict:
    """For a kernel that is for the CPU, and for GPUs of these capabilities."""
    capability = current_platform.get_device_capability()
    if capability is None or capability.to_int() in capabilities:
        return True, None
    return False, f"is not tuned for compute capability {capability.as_version_str()}"


def takes_layer(why_not: str | None) -> Verdict:
    """On a GPU, a layer that we decline goes to one of vLLM's kernels."""
    if why_not and not current_platform.is_cpu():
        _report.theirs("some quantized products", why_not)
    return why_not is None, why_not


class PackedKernel:
    """Keeps a layer's weight packed, under the name that it had, and leaves its input in floats."""

    capabilities = AMPERE_TO_HOPPER
    weight_name = "weight"
    format: str

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        config = get_current_vllm_config_or_none()
        # vLLM's dummy weights leave integers unwritten. Real weights may be loaded over them later.
        self.has_dummy_weights = config is not None and config.load_config.load_format == "dummy"

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return runs_here(cls.capabilities)

    def pack(
        self, layer: Any, *tensors: torch.Tensor | None, k: int, freed: tuple[str, ...]
    ) -> None:
        """`tensors` are those of `pack_weight`, with `N` first."""
        arguments = [None if tensor is None else tensor.data for tensor in tensors]
        packed = functional.pack_weight(*arguments, source="plain", format=self.format, k=k)
        keep_packed(layer, self.weight_name, packed, *freed)
        self.has_dummy_weights = False
        _report.ours(f"{self.format.partition('_')[0]} products")

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        packed = getattr(layer, self.weight_name)
        out: torch.Tensor = functional.quantized_linear(x, packed, bias, format=self.format)
        return out


def weight_scales(layer: Any) -> torch.Tensor:
    """Those of an 8-bit weight, which multiply under either name."""
    is_renamed = getattr(layer, "weight_scale_inv", None) is not None
    scales: torch.Tensor = layer.weight_scale_inv if is_renamed else layer.weight_scale
    return scales
