"""The forms of experts' weights: what vLLM loads, and what `fused_experts` then gets.

Each parameter has the layout of the checkpoint's tensor, with a leading dimension for the experts.
Its name is the checkpoint's too, after `w13_` for gate and up or `w2_` for down, so vLLM's loader
finds it and cuts this rank's share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter
from vllm.utils.math_utils import cdiv, round_up

from infini.ops import functional
from infini.ops._limits import FP8_BLOCK
from infini.ops.vllm import _packing

_MXFP4_BLOCK = 32


class Stack(NamedTuple):
    """A rank's gate and up, or its down. Each expert has `parts` matrices of `[rows, k]`."""

    prefix: str
    experts: int
    parts: int
    rows: int
    k: int
    dtype: torch.dtype

    @property
    def n(self) -> int:
        return self.parts * self.rows

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(self.experts, *shape, dtype=dtype or self.dtype)


class Scheme:
    """Weights in the model's dtype. The subclasses are quantized."""

    weight_name = "weight"

    def describe(self, dtype: torch.dtype) -> str:
        return self.format(dtype) or "unquantized"

    def format(self, dtype: torch.dtype) -> str:
        """That of `pack_weight`, if the weights are packed."""
        return ""

    def inner_size(self, size: int) -> int:
        """With the zeros that pad a rank's share."""
        return size

    def why_not(self, hidden: int, inner: int, is_inner_split: bool) -> str | None:
        return None

    def loader_options(self) -> dict[str, object]:
        """What tells vLLM's loader along which dimension to cut each parameter."""
        return {}

    def parameters(self, stack: Stack) -> dict[str, Tensor]:
        return {"weight": torch.empty(stack.experts, stack.n, stack.k, dtype=stack.dtype)}

    def prepare(self, layer: torch.nn.Module, stack: Stack) -> None:
        """Runs once the parameters are loaded."""

    def scale(self, layer: torch.nn.Module, prefix: str) -> Tensor | None:
        """The operand `w1_scale` or `w2_scale`."""
        return None


def _pack(
    scheme: Scheme,
    layer: torch.nn.Module,
    stack: Stack,
    tensors: Sequence[Tensor | None],
    freed: Sequence[str],
    source: str = "plain",
) -> None:
    """`tensors` are those that `pack_weight` takes after the weight."""
    name, format = stack.prefix + scheme.weight_name, scheme.format(stack.dtype)
    weight = getattr(layer, name).data
    packed = functional.pack_weight(weight, *tensors, source=source, format=format, k=stack.k)
    _packing.keep_packed(layer, name, packed, *(stack.prefix + each for each in freed))


@dataclass
class Fp8(Scheme):
    """With a scale for each `"tensor"`, `"channel"` or `"block"` of 128 by 128."""

    granularity: str
    quantizes_input: bool  # If not, the weights are packed.
    has_input_scale: bool  # It is loaded and dropped: ours are dynamic.
    scale_name: str = "weight_scale"

    def describe(self, dtype: torch.dtype) -> str:
        return self.format(dtype) or "fp8 with fp8 activations"

    def format(self, dtype: torch.dtype) -> str:
        if self.quantizes_input:
            return ""
        return "fp8_g128" if self.granularity == "block" else "fp8"

    def why_not(self, hidden: int, inner: int, is_inner_split: bool) -> str | None:
        if self.granularity == "block" and inner % FP8_BLOCK:
            return f"a rank's inner size must be whole blocks of {FP8_BLOCK}, got {inner}"
        return None

    def loader_options(self) -> dict[str, object]:
        return {"quant_method": self.granularity}

    def parameters(self, stack: Stack) -> dict[str, Tensor]:
        scales = {
            "tensor": (stack.parts,) if stack.parts > 1 else (),
            "channel": (stack.n, 1),
            "block": (cdiv(stack.n, FP8_BLOCK), cdiv(stack.k, FP8_BLOCK)),
        }
        unused = {"input_scale": stack.zeros(dtype=torch.float32)} if self.has_input_scale else {}
        return unused | {
            "weight": stack.zeros(stack.n, stack.k, dtype=torch.float8_e4m3fn),
            self.scale_name: stack.zeros(*scales[self.granularity], dtype=torch.float32),
        }

    def prepare(self, layer: torch.nn.Module, stack: Stack) -> None:
        scales = getattr(layer, stack.prefix + self.scale_name).data
        if self.granularity == "tensor":
            widths = [stack.rows] * stack.parts
            scales = _packing.scales_by_row(scales.view(stack.experts, -1), widths)
        if self.quantizes_input:
            replace_parameter(layer, stack.prefix + self.scale_name, scales)
        else:
            _pack(self, layer, stack, [scales], freed=(self.scale_name, "input_scale"))

    def scale(self, layer: torch.nn.Module, prefix: str) -> Tensor | None:
        return getattr(layer, prefix + self.scale_name) if self.quantizes_input else None


# The codes, scales, zero points and groups of columns, by the source of `pack_weight`.
_INTEGER_NAMES = {
    "gptq": ("qweight", "scales", "qzeros", "g_idx"),
    "awq": ("qweight", "scales", "qzeros", "g_idx"),
    "plain": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
}


@dataclass
class Integers(Scheme):
    source: str
    bits: int
    group_size: int  # -1 for whole rows.
    zero_points: bool
    act_order: bool = False

    def __post_init__(self) -> None:
        self.weight_name = _INTEGER_NAMES[self.source][0]
        self.act_order &= self.group_size != -1

    def format(self, dtype: torch.dtype) -> str:
        options = {"zero_points": self.zero_points, "act_order": self.act_order}
        return _packing.integer_format(self.bits, self.group_size, dtype, **options)

    def why_not(self, hidden: int, inner: int, is_inner_split: bool) -> str | None:
        if self.act_order and is_inner_split:
            return "act-order scatters its groups over the ranks, unless experts are parallel"
        reasons = (
            _packing.why_not_integers(self.bits, self.group_size, k) for k in (hidden, inner)
        )
        return next(filter(None, reasons), None)

    def loader_options(self) -> dict[str, object]:
        granularity = "channel" if self.group_size == -1 else "group"
        return {"quant_method": granularity, "is_transposed": self.source != "plain"}

    def parameters(self, stack: Stack) -> dict[str, Tensor]:
        n, k, per_word = stack.n, stack.k, 32 // self.bits
        group_size = k if self.group_size == -1 else self.group_size
        codes = [n // per_word, k] if self.source == "awq" else [n, k // per_word]
        order = 1 if self.source == "plain" else -1  # The others have `n` last.
        tensors = (
            stack.zeros(*codes[::order], dtype=torch.int32),
            stack.zeros(*[n, k // group_size][::order], dtype=_packing.scale_dtype(stack.dtype)),
            stack.zeros(*[n // per_word, k // group_size][::order], dtype=torch.int32),
            # Dummy weights leave it as it is.
            stack.zeros(k, dtype=torch.int32).add_(torch.arange(k) // group_size),
        )
        parameters = dict(zip(_INTEGER_NAMES[self.source], tensors, strict=True))
        return parameters | {"weight_shape": stack.zeros(2, dtype=torch.int64)}

    def prepare(self, layer: torch.nn.Module, stack: Stack) -> None:
        names = _INTEGER_NAMES[self.source][1:]
        scales, zeros, g_idx = (getattr(layer, stack.prefix + name).data for name in names)
        if self.act_order:
            _packing.require_whole_groups(g_idx, self.group_size)
        freed = (*names, "weight_shape")
        _pack(self, layer, stack, [scales, zeros, g_idx], freed, self.source)


class Mxfp4(Scheme):
    """As gpt-oss has it."""

    def format(self, dtype: torch.dtype) -> str:
        return "mxfp4"

    def inner_size(self, size: int) -> int:
        # vLLM gives each rank whole blocks, and Hopper's kernel wants an even number of them.
        return int(round_up(size, 2 * _MXFP4_BLOCK))

    def parameters(self, stack: Stack) -> dict[str, Tensor]:
        return {
            "weight": stack.zeros(stack.n, stack.k // 2, dtype=torch.uint8),
            "weight_scale": stack.zeros(stack.n, stack.k // _MXFP4_BLOCK, dtype=torch.uint8),
        }

    def prepare(self, layer: torch.nn.Module, stack: Stack) -> None:
        exponents = getattr(layer, stack.prefix + "weight_scale").data
        _pack(self, layer, stack, [exponents], freed=("weight_scale",))
