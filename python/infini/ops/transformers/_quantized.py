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
from infini.ops.transformers import _activations, _code, _experts, _mxfp4, _stock

_MODULE: Any = nn.Module  # Some of its methods have no annotations.
_OWN_ATTRIBUTES = ("format", "float_dtype", "device_type", "float_shapes", "stock_class")


class _Quantized(nn.Module):
    """It has another class and no weights, so code that would change one fails at once."""

    PACKED: ClassVar[dict[str, str]]  # The buffer in place of each weight.
    IS_TRANSPOSED: ClassVar = False  # Whether a stock weight has its outputs last.
    format: str
    float_dtype: torch.dtype  # What the weights' would be.
    float_shapes: dict[str, torch.Size]
    device_type: str  # Where the bytes were packed.
    stock_class: type[nn.Module]

    @classmethod
    def by_rows(cls, weight: Tensor) -> Tensor:
        return weight.mT if cls.IS_TRANSPOSED else weight

    @classmethod
    def pack(cls, weight: Tensor, format: str) -> Tensor:
        weight = cls.by_rows(weight.detach())
        *rows, k = weight.shape
        row_size = ops.packed_row_size(format, rows[-1], k, weight.device.type)
        packed = weight.new_empty(*rows, row_size, dtype=torch.uint8)
        if format == _mxfp4.FORMAT:
            _mxfp4.quantize(weight, packed)
        else:
            ops.quantize_weight(weight, format, packed)
        return packed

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
            ops.dequantize(packed, None, self.format, self.by_rows(weight))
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
                buffers[buffer] = self.pack(fn(self.dequantized(torch.float32, name)), self.format)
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
                packed.copy_(self.pack(weight.to(packed.device, self.float_dtype), self.format))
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
        is_known = type(self._modules.get("act_fn")) in _activations.NAMES
        if not (_experts.has_plain_activation(self) or (is_known and _stock.has_global_hooks())):
            raise RuntimeError(
                "accelerate: quantized experts cannot call their act_fn, which is hooked, patched "
                "or replaced. Call undo() first"
            )
        input = self._prepared(hidden_states, self.packed_down_proj)
        return _experts.run(self, input, top_k_index, top_k_weights).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return self.format


class QuantizedClampedExperts(QuantizedExperts):
    IS_TRANSPOSED: ClassVar = True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if "_apply_gate" in vars(self):
            raise RuntimeError(
                "accelerate: quantized experts cannot call their _apply_gate. Call undo() first"
            )
        input = self._prepared(hidden_states, self.packed_down_proj)
        return _experts.run_clamped(self, input, top_k_index, top_k_weights).to(hidden_states.dtype)


def _enter(cls: type[_Quantized], kind: str, parameters: tuple[str, ...], **children: str) -> None:
    _stock.CLASSES[cls] = _stock.StockClass(
        name=kind,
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
    "clamped experts": QuantizedClampedExperts,
}
# Rounding these saves next to nothing, and changes which experts run or what a state forgets.
_GATES = ("gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")


def _convert(module: Any, cls: type[_Quantized], format: str) -> None:
    """In place, so that its hooks and every reference to it hold."""
    weights = {name: module._parameters[name] for name in cls.PACKED}
    first = next(iter(weights.values()))
    with torch.inference_mode(first.is_inference()):
        packed = {name: cls.pack(weight, format) for name, weight in weights.items()}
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


def _only_calls(parent: nn.Module, child: str) -> bool:
    """Whether the code of `parent` is that of `transformers`, and never looks inside `child`."""
    cls = type(parent)
    if not cls.__module__.startswith("transformers.") or "forward" in vars(parent):
        return False
    reading = _code.read(cls.forward, cls)
    return child in reading.called - reading.inspected


def _reason_to_keep(model: nn.Module, name: str, kinds: Mapping[str, str]) -> str | None:
    """Why a linear or a module of experts must stay in floats, whatever the format."""
    module, (parent, _, child) = model.get_submodule(name), name.rpartition(".")
    kind, parent_kind = kinds.get(name, ""), kinds.get(parent)
    cls = _CLASSES_BY_KIND.get(kind)
    if cls is None or any(module._parameters.get(each) is None for each in cls.PACKED):
        return f"it is not {'a plain linear' if isinstance(module, nn.Linear) else 'plain experts'}"
    if (kind == "experts" and not _experts.is_stock(module)) or (
        kind == "clamped experts"
        and ("_apply_gate" in vars(module) or not _experts.has_stock_implementation(module))
    ):
        return "its activation or its implementation is not the stock one"
    if child in _GATES:
        return "it is a router or a gate"
    if (parent_kind, child) == ("latent attention", "kv_b_proj") or not (
        parent_kind in ("attention", "gated MLP", "sparse MLP")
        or _only_calls(model.get_submodule(parent), child)
    ):
        return "the module that holds it may read its weight"
    return None


def candidates(model: nn.Module) -> list[str]:
    """The names of what looks like a linear or like experts, within the decoder layers."""
    classes = {name: type(module) for name, module in model.named_modules()}
    layers = tuple(
        f"{name}." for name, cls in classes.items() if cls.__name__.endswith("DecoderLayer")
    )
    return [
        name
        for name, cls in classes.items()
        if name.startswith(layers)
        and (issubclass(cls, nn.Linear) or cls.__name__.endswith("Experts"))
    ]


def quantize(
    model: nn.Module, kinds: Mapping[str, str], choice: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Quantizes the projections and experts of the decoder layers, one at a time. Returns the
    format of each that it did, and the reason for each that it did not."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    formats, reasons = {}, {}
    for name in candidates(model):
        if reason := _reason_to_keep(model, name, kinds):
            reasons[name] = reason
            continue
        module, cls = model.get_submodule(name), _CLASSES_BY_KIND[kinds[name]]
        weights: list[Any] = [module._parameters[each] for each in cls.PACKED]
        format = _rounding.format_for(choice, str(weights[0].dtype).removeprefix("torch."))
        widths = [cls.by_rows(weight).shape[-1] for weight in weights]
        if any(uses[id(weight)] > 1 for weight in weights):
            reasons[name] = "its weight is shared"
        elif format == _mxfp4.FORMAT and cls is QuantizedLinear:
            reasons[name] = f"{choice} is for experts"
        elif all(_rounding.fits(format, k, weights[0].device.type) for k in widths):
            _convert(module, cls, format)
            formats[name] = format
        else:
            reasons[name] = f"{choice} needs a multiple of 32 inputs"
    return formats, reasons
