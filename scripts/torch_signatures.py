"""Derives our signatures from ATen's schemas, by the rules of docs/aten-operators.md."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

HIDDEN_TYPES = {"Generator", "MemoryFormat", "Layout", "Device"}
NUMBER_TYPES = {"Scalar", "float", "int", "SymInt"}
KNOWN_TYPES = {"Tensor", "bool", "str", "ScalarType", *NUMBER_TYPES, *HIDDEN_TYPES}

# `out` may be an input of whatever ATen tags as pointwise or also offers in place. These work by
# element or by row too, and have neither mark.
ALSO_IN_PLACE = re.compile(
    r"special_(?!logsumexp).*|_?(log_)?softmax|_?logcumsumexp|log_sigmoid|f(max|min)"
    r"|(softplus|softshrink|hardshrink|hardsigmoid|hardtanh|elu|gelu|leaky_relu)(_backward)?"
)

# The faults of torch's `out` kernels that tests/torch_backend/test_aten_operators.py has found.
# These take an output of the wrong shape, fill a right one wrongly or are missing on a GPU, so the
# backend calls the overload that returns its results.
FAULTY_OUT = {
    "_batch_norm_with_update",
    "_compute_linear_combination",
    "_native_batch_norm_legit",
    "_stack",
    "batch_norm_elemt",
    "binary_cross_entropy",
    "binary_cross_entropy_backward",
    "bmm.dtype_out",
    "cudnn_convolution",
    "fft_ihfft2",
    "fft_ihfftn",
    "narrow_copy",
    "native_batch_norm",
    "normal.float_Tensor_out",
    "normal.Tensor_float_out",
    "normal.Tensor_Tensor_out",
    "rrelu_with_noise",
    "split_copy",
    "split_with_sizes_copy",
    "unbind_copy",
}
# This runs its CPU kernel on any device. `range.out` takes the same calls, by its default step.
NEVER_CALLED = {("range", "out_")}
# These are pointwise, but their oneDNN path ignores the output's strides.
NEEDS_CONTIGUOUS_OUT = {"gelu", "gelu_backward"}
# Inputs that are written to, though the schema does not say so.
UNDECLARED_WRITES = {("native_batch_norm", "running_mean"), ("native_batch_norm", "running_var")}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # As ATen spells it, without the alias annotation.
    default: str | None = None
    is_out: bool = False
    is_written: bool = False
    schema_index: int = -1

    @property
    def element(self) -> str:
        """The type without its `?` and `[]`."""
        return re.sub(r"\W.*", "", self.type)


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    aten_name: str = ""
    aten_overload: str = ""
    form: str = "kOut"  # An enumerator of `Form` in src/torch/binding.h.
    is_pointwise: bool = False
    may_be_out: frozenset[str] = frozenset()

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p in self.parameters if not p.is_out)

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p in self.parameters if p.is_out)

    @property
    def types(self) -> tuple[str, ...]:
        """What a call can tell apart: signatures with the same `types` are equal."""
        return tuple(
            re.sub(r"\d", "", p.type).replace("SymInt", "int").replace("float", "Scalar")
            for p in self.parameters
        )

    @property
    def input_types(self) -> tuple[str, ...]:
        return self.types[: len(self.inputs)]

    def schema(self) -> str:
        written = self.outputs + tuple(p for p in self.inputs if p.is_written)
        aliases = dict.fromkeys(self.may_be_out, "(a)")
        aliases.update({p.name: f"({chr(ord('a') + i)}!)" for i, p in enumerate(written)})

        def spell(p: Parameter) -> str:
            kind = p.type.replace("SymInt", "int")
            kind = kind.replace("Tensor", "Tensor" + aliases.get(p.name, ""))
            return f"{kind} {p.name}" + ("" if p.default is None else f"={p.default}")

        return f"{self.name}({', '.join(map(spell, self.parameters))}) -> ()"


def operator_name(aten_name: str) -> str:
    """`_softmax` is `internal_softmax`, and `sub_` belongs to `sub`."""
    name = aten_name.removesuffix("_")
    return f"internal{name}" if name.startswith("_") else name


def parse_parameters(schema: str) -> tuple[Parameter, ...]:
    """Reads a schema in PyTorch's notation. Its trailing written tensors are its outputs."""
    text = schema[schema.index("(") + 1 : schema.rindex(") ->")]
    pattern = r"(\w+)(\([^)]*\))?([\[\]\d?]*)\s+(\w+)(?:=(\[[^]]*\]|[^,]+))?"
    parameters = [
        Parameter(name, element + suffix, default or None, False, "!" in alias, index)
        for index, (element, alias, suffix, name, default) in enumerate(re.findall(pattern, text))
    ]
    for index in reversed(range(len(parameters))):
        if not parameters[index].is_written:
            break
        parameters[index] = replace(parameters[index], is_out=True)
    return tuple(parameters)


def _spell_default(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _read(overload: Any) -> Signature | None:
    """The signature of one ATen overload, or None if a call cannot express its arguments."""
    schema = overload._schema
    aten_name = schema.name.removeprefix("aten::")
    parameters = []
    for parameter, argument in zip(parse_parameters(str(schema)), schema.arguments, strict=True):
        is_dimname = parameter.element == "str" and parameter.name in ("dim", "names")
        if is_dimname or parameter.element not in KNOWN_TYPES:
            return None
        if parameter.element not in HIDDEN_TYPES:
            name = "input" if parameter.name == "self" else parameter.name
            default = parameter.default and _spell_default(argument.default_value)
            is_written = parameter.is_written or (aten_name, name) in UNDECLARED_WRITES
            parameters.append(
                Parameter(
                    name,
                    parameter.type,
                    default,
                    argument.is_out,
                    is_written,
                    parameter.schema_index,
                )
            )
    return Signature(
        operator_name(aten_name),
        tuple(parameters),
        aten_name,
        schema.overload_name,
        "kInPlace" if aten_name.endswith("_") else "kOut",
    )


class Aten:
    """The schemas of the installed torch."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        # The rest of `torch.ops.aten` exists only in TorchScript.
        self._in_dispatcher = set(torch._C._dispatch_get_all_op_names())

    def _overloads(self, aten_name: str) -> Iterator[tuple[Signature, Any]]:
        packet = getattr(self._torch.ops.aten, aten_name, None)
        for name in packet.overloads() if packet else ():
            overload = getattr(packet, name)
            if overload.name() in self._in_dispatcher and (signature := _read(overload)):
                yield signature, overload.tags

    def signatures(self, aten_name: str) -> list[Signature]:
        """One signature for each usable schema of an allowlisted name, plain `.out` first."""
        stem = aten_name.removesuffix("_")
        family = [*self._overloads(stem), *self._overloads(f"{stem}_")]
        pointwise = {s.input_types for s, tags in family if self._torch.Tag.pointwise in tags}
        has_in_place = any(s.form == "kInPlace" for s, _ in family)
        found = []
        for signature, _ in family:
            if signature.aten_name != aten_name or (aten_name == stem and not signature.outputs):
                continue
            is_pointwise = signature.input_types in pointwise
            tensors = {p.name for p in signature.inputs if p.type in ("Tensor", "Tensor?")}
            if not (is_pointwise or ALSO_IN_PLACE.fullmatch(stem)):
                tensors &= {"input", "other"} if has_in_place else set()
            is_pointwise &= stem not in NEEDS_CONTIGUOUS_OUT
            found.append(
                replace(signature, is_pointwise=is_pointwise, may_be_out=frozenset(tensors))
            )
        return sorted(found, key=lambda s: s.aten_overload != "out")

    def made_safe(self, signature: Signature) -> Signature:
        """Keeps ATen from writing to an output before it has checked the shapes of all."""
        if signature.form != "kOut":
            return signature
        name = signature.aten_name
        twins = [s for s, _ in self._overloads(name) if s.types == signature.input_types]
        twins = [s for s in twins if not s.outputs]
        if FAULTY_OUT & {name, f"{name}.{signature.aten_overload}"}:
            if not twins:
                raise ValueError(f"{name}.{signature.aten_overload} has no functional overload")
            return replace(signature, aten_overload=twins[0].aten_overload, form="kReturned")
        if sum(p.is_written for p in signature.parameters) == 1 or any(
            map(self._is_structured, twins)
        ):
            return signature
        return replace(signature, form="kStaged")

    def _is_structured(self, signature: Signature) -> bool:
        """A structured kernel sizes its outputs in a step of its own. Only those have this key."""
        name = f"aten::{signature.aten_name}.{signature.aten_overload}".removesuffix(".")
        key = "CompositeExplicitAutogradNonFunctional"
        return self._torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    def on_copy(self, signature: Signature) -> Signature:
        """The overload of an in-place signature that leaves `input` alone and writes `out`."""
        first, *rest = signature.parameters
        out = Parameter("out", "Tensor", is_out=True, is_written=True)
        result = replace(signature, parameters=(replace(first, is_written=False), *rest, out))
        for twin, tags in self._overloads(signature.aten_name.removesuffix("_")):
            # ATen's own `out` kernel gives the same result without the copy.
            is_own_kernel = twin.outputs and self._torch.Tag.generated not in tags
            if is_own_kernel and twin.types == result.types:
                name, overload = twin.aten_name, twin.aten_overload
                return replace(result, aten_name=name, aten_overload=overload, form="kOut")
        return replace(result, form="kOnCopy")


def distinct(signatures: Sequence[Signature]) -> list[Signature]:
    """Keeps the first of equal signatures."""
    first: dict[tuple[str, ...], Signature] = {}
    for signature in signatures:
        first.setdefault(signature.types, signature)
    return list(first.values())


def tensors_first(signature: Signature, siblings: Sequence[Signature]) -> Signature:
    """Moves to the front the tensor inputs, and the numbers that a sibling takes as tensors."""
    tensor_places = {p.schema_index for s in siblings for p in s.inputs if p.element == "Tensor"}

    def moves(p: Parameter) -> bool:
        stands_in = p.type.rstrip("?") in NUMBER_TYPES and p.schema_index in tensor_places
        return p.element == "Tensor" or stands_in

    inputs = sorted(signature.inputs, key=lambda p: not moves(p))
    return replace(signature, parameters=(*inputs, *signature.outputs))


def overloads(aten: Aten, schemas: Sequence[Signature]) -> list[Signature]:
    """Every signature of one operator. Of equal ones, that closest to ATen's stays."""
    usable = [s for s in schemas if (s.aten_name, s.aten_overload) not in NEVER_CALLED]
    direct = [aten.made_safe(s) for s in usable]
    direct += [aten.on_copy(s) for s in schemas if s.form == "kInPlace"]
    return distinct([*direct, *(tensors_first(s, schemas) for s in direct)])
