"""Integer weights with float activations: GPTQ, AWQ, and compressed-tensors' W4A16 and W8A16."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from infini.ops.vllm import _packing
from infini.ops.vllm._packing import INTEGER_BLOCK
from infini.ops.vllm._quantized.base import PackedKernel, Verdict, runs_here, takes_layer

# By whether the checkpoint has zero points.
_CODES = {
    False: (scalar_types.uint4b8, scalar_types.uint8b128),
    True: (scalar_types.uint4, scalar_types.uint8),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _has_act_order(config: MPLinearLayerConfig) -> bool:
    return bool(config.has_g_idx and config.group_size != -1)


def _splits_groups(config: MPLinearLayerConfig) -> bool:
    """Act-order scatters each group over all inputs, so a rank with some of them has parts."""
    is_split: bool = config.partition_weight_shape[0] != config.full_weight_shape[0]
    return is_split and _has_act_order(config)


def _why_not(config: MPLinearLayerConfig) -> str | None:
    if config.act_type not in _FLOATS:
        return f"activations must be fp16, bf16 or fp32, got {config.act_type}"
    if config.weight_type not in _CODES[bool(config.zero_points)]:
        return f"weights must be unsigned codes of 4 or 8 bits, got {config.weight_type}"
    bits, k = config.weight_type.size_bits, config.partition_weight_shape[0]
    if not _splits_groups(config):
        return _packing.why_not_integers(bits, config.group_size, k)
    if not current_platform.is_cpu():
        return "act-order scatters its groups over the ranks"
    of_whole = _packing.why_not_integers(bits, config.group_size, config.full_weight_shape[0])
    return of_whole or _packing.why_not_integers(bits, -1, k)


def _outputs_first(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.data.T if getattr(parameter, "output_dim", 0) else parameter.data


def _padded_width(config: MPLinearLayerConfig) -> int:
    """The most columns that a rank can have once its part of each group fills whole blocks."""
    k, whole_k = config.partition_weight_shape[0], config.full_weight_shape[0]
    padding = (INTEGER_BLOCK - 1) * (whole_k // config.group_size)
    return int(min((k + padding) // INTEGER_BLOCK * INTEGER_BLOCK, whole_k))


def _in_whole_blocks(
    g_idx: torch.Tensor, groups: int, group_size: int, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Adds columns, up to `width`, until each group has whole blocks of them.

    Returns the block of each column, and the group of each block.
    """
    if g_idx.min() < 0 or g_idx.max() >= groups or g_idx.bincount().max() > group_size:
        raise ValueError(
            f"g_idx must give each of {groups} groups at most {group_size} columns, "
            f"got groups {int(g_idx.min())} to {int(g_idx.max())} of other sizes"
        )
    added = -g_idx.bincount(minlength=groups) % INTEGER_BLOCK
    added[0] += width - len(g_idx) - added.sum()
    column_groups, order = torch.cat([g_idx, torch.repeat_interleave(added)]).sort(stable=True)
    return (order.argsort() // INTEGER_BLOCK).int(), column_groups[::INTEGER_BLOCK]


class InfiniIntegerKernel(PackedKernel, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return cls.capabilities.start

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> Verdict:
        here = runs_here(cls.capabilities)
        return takes_layer(_why_not(c)) if here[0] else here

    def __init__(self, c: MPLinearLayerConfig, *names: str | None, **named: str | None) -> None:
        super().__init__(c, *names, **named)
        self.weight_name = self.w_q_name
        # Columns whose input is 0, which make whole groups of a rank's parts of them.
        self.padding = _padded_width(c) - c.partition_weight_shape[0] if _splits_groups(c) else 0
        self.format = _packing.integer_format(
            c.weight_type.size_bits,
            INTEGER_BLOCK if _splits_groups(c) else c.group_size,
            c.act_type,
            zero_points=bool(c.zero_points),
            act_order=_has_act_order(c),
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.config
        codes, scales, zeros, g_idx = self._get_weight_params(layer)
        codes = _outputs_first(codes)
        scales = _outputs_first(scales).to(_packing.scale_dtype(config.act_type))
        zeros = _outputs_first(zeros) if config.zero_points else None
        g_idx = g_idx.data if _has_act_order(config) else None
        k = config.partition_weight_shape[0]
        if g_idx is not None and self.has_dummy_weights:
            g_idx = _packing.groups_in_order(k, config.group_size, codes.device)

        if _splits_groups(config):
            k += self.padding
            g_idx, groups = _in_whole_blocks(g_idx, scales.shape[1], config.group_size, k)
            words = self.padding * config.weight_type.size_bits // 32
            codes, scales = torch.nn.functional.pad(codes, (0, words)), scales[:, groups]
            zeros = None if zeros is None else zeros[:, groups]
        elif g_idx is not None:
            _packing.require_whole_groups(g_idx, config.group_size)
        freed = tuple(filter(None, (self.w_s_name, self.w_zp_name, self.w_gidx_name)))
        self.pack(layer, codes, scales, zeros, g_idx, k=k, freed=freed)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.padding:
            x = torch.nn.functional.pad(x, (0, self.padding))
        return super().apply_weights(layer, x, bias)
