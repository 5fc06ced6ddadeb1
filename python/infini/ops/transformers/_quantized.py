"""What an `nn.Linear` or a module of experts becomes under `accelerate(quantize=...)`.

Packed bytes belong to one platform and version. So whatever leaves the module, for a file, another
platform or `undo`, leaves as the floats that the bytes stand for.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from infini import ops
from infini.ops import _rounding
from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _experts, _stock

_MODULE: Any = nn.Module  # Some of its methods have no annotations.
_OWN_ATTRIBUTES = ("format", "float_dtype", "device_type", "float_shapes", "stock_class")


def _pack(weight: Tensor, format: str) -> Tensor:
    *rows, k = weight.shape
    row_size = ops.packed_row_size(format, rows[-1], k, weight.device.type)
    packed = weight.new_empty(*rows, row_size, dtype=torch.uint8)
    ops.quantize_weight(weight.detach(), format, packed)
    return packed


class _Quantized(nn.Module):
    """It has another class and no weights, so code that would change one fails at once."""

    PACKED: ClassVar[dict[str, str]]  # The buffer in place of each weight.
    format: str
    float_dtype: torch.dtype  # What the weights' would be.
    float_shapes: dict[str, torch.Size]
    device_type: str  # Where the bytes were packed.
    stock_class: type[nn.Module]

    def _prepared(self, input: Tensor, packed: Tensor) -> Tensor:
        if packed.device.type != self.device_type:
            raise RuntimeError(
                f"accelerate: weights packed for {self.device_type} were copied to "
                f"{packed.device}. Move a quantized module with its own to()"
            )
        if torch.is_autocast_enabled(self.device_type):
            return input.to(torch.get_autocast_dtype(self.device_type))
        return input

    def _refuse_weight(self, name: str) -> None:
        if name in self.PACKED:
            raise AttributeError(
                f"a module that accelerate has quantized has no {name} until undo()"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_weight(name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        self._refuse_weight(name)
        return super().__getattr__(name)

    def _packed(self, name: str) -> Tensor:
        return cast(Tensor, self._buffers[self.PACKED[name]])

    def dequantized(self, dtype: torch.dtype, name: str = "weight") -> Tensor:
        packed = self._packed(name)
        weight = packed.new_empty(self.float_shapes[name], dtype=dtype)
        if not weight.is_meta:
            ops.dequantize(packed, None, self.format, weight)
        return weight

    def stock_state(self) -> dict[str, Any]:
        """The attributes of the stock module with these weights."""
        state = {k: v for k, v in _MODULE.__getstate__(self).items() if k not in _OWN_ATTRIBUTES}
        weights = {
            name: nn.Parameter(self.dequantized(self.float_dtype, name)) for name in self.PACKED
        }
        buffers = set(self.PACKED.values())
        return state | {
            "_parameters": self._parameters | weights,
            "_buffers": {k: v for k, v in self._buffers.items() if k not in buffers},
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - buffers,
        }

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (self.stock_class,), self.stock_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Quantized:
        twin = memo[id(self)] = object.__new__(type(self))
        _MODULE.__setstate__(twin, copy.deepcopy(_MODULE.__getstate__(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Quantized:
        """`to` and its kin. `fn` never sees the bytes, only where it would take a weight."""
        buffers = {}
        for name, buffer in self.PACKED.items():
            moved = fn(self._packed(name).new_empty(0, dtype=self.float_dtype))
            if moved.device.type == self.device_type or moved.is_meta:
                buffers[buffer] = self._packed(name).to(moved.device)
            else:
                buffers[buffer] = _pack(fn(self.dequantized(torch.float32, name)), self.format)
        self._buffers.update(dict.fromkeys(buffers))
        try:
            _MODULE._apply(self, fn, recurse)
        finally:
            self._buffers.update(buffers)
            self.device_type = moved.device.type
        self.float_dtype = moved.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in self.PACKED:
            # On the host, since the device may have no room for them all.
            weight = self.dequantized(self.float_dtype, name)
            destination[prefix + name] = weight if weight.is_meta else weight.cpu()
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
        others = dict(state_dict)
        for name, shape in self.float_shapes.items():
            key, packed = prefix + name, self._packed(name)
            if (weight := others.pop(key, None)) is None:
                missing_keys.append(key)
            elif weight.shape != shape:
                error_msgs.append(f"{key} must have shape {list(shape)}, got {list(weight.shape)}")
            else:
                packed.copy_(_pack(weight.to(packed.device, self.float_dtype), self.format))
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class QuantizedLinear(_Quantized):
    PACKED: ClassVar = {"weight": "packed"}
    in_features: int
    out_features: int
    bias: Tensor | None
    packed: Tensor

    def forward(self, input: Tensor) -> Tensor:
        packed, bias = self.packed, self.bias
        input = self._prepared(input, packed)
        bias = None if bias is None else bias.to(input.dtype)
        out = input.new_empty(*input.shape[:-1], self.out_features)
        TORCH.run("quantized_linear", input, packed, bias, None, self.format, False, "", [], out)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.format}"


class QuantizedExperts(_Quantized):
    PACKED: ClassVar = {name: f"packed_{name}" for name in _experts.WEIGHTS}
    packed_down_proj: Tensor

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not _experts.has_plain_activation(self) and not _stock.has_global_hooks():
            raise RuntimeError(
                "accelerate: quantized experts cannot call their act_fn, which is hooked, patched "
                "or replaced. Call undo() first"
            )
        input = self._prepared(hidden_states, self.packed_down_proj)
        return _experts.run(self, input, top_k_index, top_k_weights).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return self.format


def _enter(cls: type[_Quantized], kind: str, parameters: tuple[str, ...], **children: str) -> None:
    _stock.CLASSES[cls] = _stock.StockClass(
        kind=kind,
        pins=(_stock.pin(cls, "forward"), (cls, "__call__", _stock.CALL)),
        children=children,
        parameters=parameters,
        names=frozenset(),
        source=None,
        forward=cls.forward,
    )


_enter(QuantizedLinear, "linear", ("bias",))
_enter(QuantizedExperts, "experts", (), act_fn="activation")
_CLASSES_BY_KIND: dict[str, type[_Quantized]] = {
    "linear": QuantizedLinear,
    "experts": QuantizedExperts,
}


def _convert(module: Any, cls: type[_Quantized], format: str) -> None:
    """In place, so that its hooks and every reference to it hold."""
    weights = {name: module._parameters[name] for name in cls.PACKED}
    first = next(iter(weights.values()))
    with torch.inference_mode(first.is_inference()):
        packed = {name: _pack(weight, format) for name, weight in weights.items()}
    module.stock_class, module.__class__ = type(module), cls
    for name, buffer in cls.PACKED.items():
        module._parameters[name] = None  # Which tells `_direct` at no cost to other modules.
        module.register_buffer(buffer, packed[name], persistent=False)
    module.float_shapes = {name: weight.shape for name, weight in weights.items()}
    module.format, module.float_dtype, module.device_type = format, first.dtype, first.device.type
    if cls is QuantizedLinear:
        module.out_features, module.in_features = first.shape


def restore(module: nn.Module) -> None:
    if isinstance(module, _Quantized):
        vars(module).update(module.stock_state())
        cast(Any, module).__class__ = module.stock_class
        for name in _OWN_ATTRIBUTES:
            delattr(module, name)


def quantize(
    model: nn.Module, kinds: Mapping[str, str], replaced: Mapping[str, str], choice: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Quantizes the projections and experts of attention and MLP modules, one at a time. Returns
    the format of each that it did, and the reason for each that it did not."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    formats, reasons = {}, {}
    for name, kind in kinds.items():
        parent = name.rpartition(".")[0]
        if kind not in _CLASSES_BY_KIND or "decoder layer" not in map(kinds.get, _ancestors(name)):
            continue
        module, cls = model.get_submodule(name), _CLASSES_BY_KIND[kind]
        weights: list[Any] = [module._parameters.get(each) for each in cls.PACKED]
        if name not in replaced or any(weight is None for weight in weights):
            reasons[name] = f"it is not {'a plain linear' if kind == 'linear' else 'plain experts'}"
        elif kind == "experts" and not _experts.is_stock(module):
            reasons[name] = "its activation or its implementation is not the stock one"
        elif replaced.get(parent) not in ("attention", "gated MLP", "sparse MLP"):
            reasons[name] = "the module that holds it may read its weight"
        elif any(uses[id(weight)] > 1 for weight in weights):
            reasons[name] = "its weight is shared"
        else:
            format = _rounding.format_for(choice, str(weights[0].dtype).removeprefix("torch."))
            if all(_rounding.fits(format, each.shape[-1], each.device.type) for each in weights):
                _convert(module, cls, format)
                formats[name] = format
            else:
                reasons[name] = f"{choice} needs a multiple of 32 inputs"
    return formats, reasons


def _ancestors(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "."]
