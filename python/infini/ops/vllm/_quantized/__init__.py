"""Products with quantized weights, as kernels that vLLM's own checkpoint readers choose from."""

from typing import Any

from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from infini.ops.vllm import _patches
from infini.ops.vllm._quantized import integers, packed, scaled

# For each of vLLM's tables, our kernels in the order in which to try them.
_KERNELS: dict[str, list[type]] = {
    "_POSSIBLE_KERNELS": [integers.InfiniIntegerKernel],
    "_POSSIBLE_INT8_KERNELS": [scaled.InfiniScaledInt8Kernel, packed.InfiniPackedInt8Kernel],
    "_POSSIBLE_FP8_KERNELS": [packed.InfiniPackedFp8W8A8Kernel, scaled.InfiniScaledFp8Kernel],
    "_POSSIBLE_FP8_BLOCK_KERNELS": [
        packed.InfiniPackedFp8W8A8Kernel,
        scaled.InfiniScaledBlockFp8Kernel,
    ],
    "_POSSIBLE_WFP8A16_KERNELS": [packed.InfiniPackedFp8Kernel],
    "_POSSIBLE_MXFP4_KERNELS": [packed.InfiniMxFp4Kernel],
    "_POSSIBLE_NVFP4_KERNELS": [packed.InfiniNvFp4Kernel],
}


def _put_ours_first() -> None:
    """`register_linear_kernel` would put them last, and cannot reach two of the tables.

    A `linear_backend` that the user names still leaves only its own kernels.
    """
    platform = current_platform._enum
    for name, ours in _KERNELS.items():
        table = getattr(linear, name)
        # Without their compiled code, vLLM's CPU kernels would take a layer and then fail.
        theirs = [each for each in table.get(platform, []) if not each.__module__.endswith(".cpu")]
        _patches.patch(linear, name, {**table, platform: [*ours, *theirs]})


def _take_weight_only_nvfp4() -> None:
    """For that, vLLM names Marlin without a look at its tables."""
    ours, marlin = packed.InfiniNvFp4Kernel, linear.MarlinNvFp4LinearKernel
    if not ours.is_supported()[0] or ours.__name__ in envs.VLLM_DISABLED_KERNELS:
        return

    def kernel(config: Any) -> Any:
        return (ours if linear._get_linear_backend() == "auto" else marlin)(config)

    _patches.patch(linear, "MarlinNvFp4LinearKernel", ours)
    _patches.patch(modelopt, "MarlinNvFp4LinearKernel", kernel)


def _allow_8_bit_gptq() -> None:
    """On the CPU, vLLM refuses it before it asks any kernel."""
    stock = marlin_utils._query_cpu_marlin_supported_quant_types

    def types(has_zp: bool | None = None, include_fp_type: bool = True) -> list[Any]:
        return [*stock(has_zp, include_fp_type), *([] if has_zp else [scalar_types.uint8b128])]

    _patches.patch(marlin_utils, "_query_cpu_marlin_supported_quant_types", types)


def register() -> None:
    _put_ours_first()
    _take_weight_only_nvfp4()
    if current_platform.is_cpu():
        _allow_8_bit_gptq()
