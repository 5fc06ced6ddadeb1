"""What an `nn.Linear` becomes under `accelerate(quantize=...)`.

Packed bytes belong to one platform and version. So whatever leaves the module, for a file, another
platform or `undo`, leaves as the floats that the bytes stand for.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from infini import ops
from infini.ops import _rounding
from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _stock

_MODULE: Any = nn.Module  # Some of its methods have no annotations.
_OWN_ATTRIBUTES = ("format", "float_dtype", "device_type")
_NO_WEIGHT = "a linear that accelerate has quantized has no weight until undo()"


def _pack(weight: Tensor, format: str) -> Tensor:
    n, k = weight.shape
    row_size = ops.packed_row_size(format, n, k, weight.device.type)
    packed = weight.new_empty(n, row_size, dtype=torch.uint8)
    ops.quantize_weight(weight.detach(), format, packed)
    return packed


class QuantizedLinear(nn.Module):
    """It is no `nn.Linear` and has no `weight`, so code that would change one fails at once."""

    in_features: int
    out_features: int
    bias: Tensor | None
    packed: Tensor
    format: str
    float_dtype: torch.dtype  # What the weight's would be.
    device_type: str  # Where the bytes were packed.

    def forward(self, input: Tensor) -> Tensor:
        packed, bias = self.packed, self.bias
        if packed.device.type != self.device_type:
            raise RuntimeError(
                f"accelerate: weights packed for {self.device_type} were copied to "
                f"{packed.device}. Move a quantized module with its own to()"
            )
        if torch.is_autocast_enabled(self.device_type):
            input = input.to(torch.get_autocast_dtype(self.device_type))
        bias = None if bias is None else bias.to(input.dtype)
        out = input.new_empty(*input.shape[:-1], self.out_features)
        TORCH.run("quantized_linear", input, packed, bias, None, self.format, False, "", [], out)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.format}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        weight = self.packed.new_empty(self.out_features, self.in_features, dtype=dtype)
        if not weight.is_meta:
            ops.dequantize(self.packed, None, self.format, weight)
        return weight

    def stock_state(self) -> dict[str, Any]:
        """The attributes of the `nn.Linear` with these weights."""
        state = {k: v for k, v in _MODULE.__getstate__(self).items() if k not in _OWN_ATTRIBUTES}
        weight = nn.Parameter(self.dequantized(self.float_dtype))
        return state | {
            "_parameters": self._parameters | {"weight": weight},
            "_buffers": {k: v for k, v in self._buffers.items() if k != "packed"},
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - {"packed"},
        }

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (nn.Linear,), self.stock_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedLinear:
        twin = memo[id(self)] = object.__new__(type(self))
        _MODULE.__setstate__(twin, copy.deepcopy(_MODULE.__getstate__(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        """`to` and its kin. `fn` never sees the bytes, only where it would take a weight."""
        moved = fn(self.packed.new_empty(0, dtype=self.float_dtype))
        if moved.device.type == self.device_type or moved.is_meta:
            packed = self.packed.to(moved.device)
        else:
            packed = _pack(fn(self.dequantized(torch.float32)), self.format)
        self._buffers["packed"] = None
        try:
            _MODULE._apply(self, fn, recurse)
        finally:
            self.packed, self.device_type = packed, packed.device.type
        self.float_dtype = moved.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # On the host, since the device may have no room for them all.
        weight = self.dequantized(self.float_dtype)
        destination[prefix + "weight"] = weight if weight.is_meta else weight.cpu()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name, shape = prefix + "weight", [self.out_features, self.in_features]
        if name not in state_dict:
            missing_keys.append(name)
        elif list((weight := state_dict[name]).shape) != shape:
            error_msgs.append(f"{name} must have shape {shape}, got {list(weight.shape)}")
        else:
            self.packed.copy_(_pack(weight.to(self.packed.device, self.float_dtype), self.format))
        others = {key: value for key, value in state_dict.items() if key != name}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


_stock.CLASSES[QuantizedLinear] = _stock.StockClass(
    kind="linear",
    pins=(_stock.pin(QuantizedLinear, "forward"), (QuantizedLinear, "__call__", _stock.CALL)),
    children={},
    parameters=("bias",),
    source=None,
    forward=QuantizedLinear.forward,
)


def _convert(module: Any, format: str) -> None:
    """In place, so that its hooks and every reference to it hold."""
    weight = module.weight
    with torch.inference_mode(weight.is_inference()):
        packed = _pack(weight, format)
    module.__class__ = QuantizedLinear
    module._parameters["weight"] = None  # Which tells `_direct` at no cost to other modules.
    module.register_buffer("packed", packed, persistent=False)
    module.out_features, module.in_features = weight.shape
    module.format, module.float_dtype, module.device_type = format, weight.dtype, weight.device.type


def restore(module: nn.Module) -> None:
    if isinstance(module, QuantizedLinear):
        vars(module).update(module.stock_state())
        for name in _OWN_ATTRIBUTES:
            delattr(module, name)
        cast(Any, module).__class__ = nn.Linear


def quantize(
    model: nn.Module, kinds: Mapping[str, str], replaced: Mapping[str, str], choice: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Quantizes the projections of attention and MLP modules, one at a time. Returns the format
    of each that it did, and the reason for each that it did not."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    formats, reasons = {}, {}
    for name, kind in kinds.items():
        parent = name.rpartition(".")[0]
        if kind != "linear" or "decoder layer" not in map(kinds.get, _ancestors(name)):
            continue
        module = model.get_submodule(name)
        weight = module._parameters.get("weight")
        if name not in replaced or weight is None:
            reasons[name] = "it is not a plain linear"
        elif replaced.get(parent) not in ("attention", "gated MLP"):
            reasons[name] = "the module that holds it may read its weight"
        elif uses[id(weight)] > 1:
            reasons[name] = "its weight is shared"
        else:
            format = _rounding.format_for(choice, str(weight.dtype).removeprefix("torch."))
            if _rounding.fits(format, weight.shape[1], weight.device.type):
                _convert(module, format)
                formats[name] = format
            else:
                reasons[name] = f"{choice} needs a multiple of 32 inputs"
    return formats, reasons


def _ancestors(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "."]
