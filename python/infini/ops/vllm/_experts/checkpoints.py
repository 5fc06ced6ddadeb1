"""Which form a layer's experts have, by vLLM's reading of the checkpoint's config."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.platforms import current_platform

from infini.ops._limits import FP8_BLOCK
from infini.ops.vllm._experts.weights import Fp8, Integers, Mxfp4, Scheme

# Or else why `fused_experts` cannot take them.
Found: TypeAlias = Scheme | str


def multiplies_fp8() -> bool:
    """Only Hopper has tuned products of two fp8 factors. Elsewhere packed weights are faster."""
    return bool(current_platform.is_device_capability(90))


def _fp8(granularity: str, block: list[int] | None, inputs: str | None, **names: str) -> Found:
    """`inputs` are quantized with `"static"` or `"dynamic"` scales, or not at all."""
    if granularity not in ("tensor", "channel", "block"):
        return f"fp8 has a scale for each {granularity}"
    if granularity == "block" and list(block or ()) != [FP8_BLOCK, FP8_BLOCK]:
        return f"an fp8 block must be [{FP8_BLOCK}, {FP8_BLOCK}], got {block}"
    return Fp8(granularity, inputs is not None and multiplies_fp8(), inputs == "static", **names)


def _of_fp8(config: Any, layer: RoutedExperts) -> Found:
    if is_layer_skipped(layer.layer_name, config.ignored_layers, config.packed_modules_mapping):
        return Scheme()
    if config.store_dtype == "mxfp4":
        return "they are stored as mxfp4 in an fp8 checkpoint"
    if not config.is_checkpoint_fp8_serialized:
        return "they are quantized while they load"
    if config.weight_block_size is None:
        return _fp8("tensor", None, config.activation_scheme)
    return _fp8("block", config.weight_block_size, "dynamic", scale_name="weight_scale_inv")


def _of_gptq(config: Any, layer: RoutedExperts) -> Found:
    overrides = get_dynamic_override(config, layer.layer_name, default_value=None)
    if overrides is False:
        return Scheme()
    setting = (overrides or {}).get
    if not setting("sym", config.is_sym):
        return "GPTQ's weights have zero points"
    bits, group_size = setting("bits", config.weight_bits), setting("group_size", config.group_size)
    return Integers("gptq", bits, group_size, False, setting("desc_act", config.desc_act))


def _of_awq(config: Any, layer: RoutedExperts) -> Found:
    if is_layer_skipped(layer.layer_name, config.modules_to_not_convert, skip_with_substr=True):
        return Scheme()
    if config.weight_bits != 4 or not config.zero_point:
        return "AWQ's weights must have 4 bits and zero points"
    return Integers("awq", 4, config.group_size, zero_points=True)


def _of_compressed_tensors(config: Any, layer: RoutedExperts) -> Found:
    config._add_fused_moe_to_target_scheme_map()
    names = [f"{layer.layer_name}.0.{matrix}_proj" for matrix in ("gate", "up", "down")]
    group, *others = (config.get_scheme_dict(layer, name) for name in names)
    if any(other != group for other in others):
        return "gate, up and down are quantized differently"
    if group is None or group.get("weights") is None:
        return Scheme()
    weights, inputs = group["weights"], group.get("input_activations")
    strategy = getattr(weights.strategy, "value", weights.strategy)
    if weights.type == "float" and weights.num_bits == 8:
        scales = None if inputs is None else "dynamic" if inputs.dynamic else "static"
        return _fp8(strategy, weights.block_structure, scales)
    if group["format"] != "pack-quantized" or weights.type != "int" or inputs is not None:
        return f"they are {group['format']}" + " with quantized activations" * (inputs is not None)
    if strategy not in ("group", "channel"):
        return f"integers have a scale for each {strategy}"
    group_size = weights.group_size if strategy == "group" else -1
    act_order = weights.actorder in ("group", "dynamic")
    return Integers("plain", weights.num_bits, group_size, not weights.symmetric, act_order)


_READERS: dict[str, Callable[[Any, RoutedExperts], Found]] = {
    "fp8": _of_fp8,
    "auto_gptq": _of_gptq,
    "auto_awq": _of_awq,
    "compressed-tensors": _of_compressed_tensors,
    "gpt_oss_mxfp4": lambda config, layer: Mxfp4(),
}


def scheme_of(layer: RoutedExperts) -> Found:
    if (config := layer.quant_config) is None:
        return Scheme()
    if (read := _READERS.get(config.get_name())) is None:
        return f"the checkpoint's method is {config.get_name()}"
    return read(config, layer)
