"""What a record holds, and the calls that it makes."""

import abc
import ast
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import torch

from infini.ops import _declarations
from infini.ops._records.tensors import FLOATS

if TYPE_CHECKING:
    from infini.ops._records.draw import Draw
    from infini.ops._records.sample import Make

# By the names in one of the operator's schemas, with tensors on the CPU. Optional ones may be left
# out. Under "meaning" a record may note, for its reference, what opaque bytes stand for.
Arguments: TypeAlias = dict[str, Any]

# The same as attributes, with the default of every parameter that was left out.
Values: TypeAlias = SimpleNamespace


class Cost(NamedTuple):
    """The least that a call must do."""

    bytes_moved: float
    flops: float = 0


def size_bytes(*values: object) -> int:
    """Of the tensors among `values`, and in their lists."""
    total = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            total += value.numel() * value.element_size()
        elif isinstance(value, list):
            total += size_bytes(*value)
    return total


def values_of(name: str, arguments: Arguments) -> Values:
    schemas = reversed(_declarations.native()[name].schemas)
    defaults = {p.name: p.default or "None" for schema in schemas for p in schema.parameters}
    return Values(**{key: ast.literal_eval(text) for key, text in defaults.items()} | arguments)


class Call:
    """An operator's arguments, and the first of its schemas that they fit."""

    def __init__(self, name: str, arguments: Arguments) -> None:
        self.name, self.values = name, values_of(name, arguments)
        self.arguments = {key: value for key, value in arguments.items() if key != "meaning"}
        for schema in _declarations.native()[name].schemas:
            self.parameters = {parameter.name: parameter for parameter in schema.parameters}
            needed = {p.name for p in schema.parameters if not p.default and p.type[-1] != "?"}
            if needed <= self.arguments.keys() <= self.parameters.keys():
                return
        raise LookupError(f"no schema of {name} takes {', '.join(self.arguments)}")

    def written(self) -> list[str]:
        """The names of the tensors that the call may change."""
        mutable = [name for name, parameter in self.parameters.items() if parameter.is_mutable]
        return [name for name in mutable if self.arguments.get(name) is not None]

    def positional(self) -> Arguments:
        """Every parameter in order, but for defaults at the end."""
        names = list(self.parameters)
        while self.parameters[names[-1]].default and names[-1] not in self.arguments:
            names.pop()
        return {name: getattr(self.values, name) for name in names}


class Record(abc.ABC):
    """A subclass is named as its operator's class, and lies in the folder of its family.

    Bases that several operators share have names that start with an underscore.
    """

    # What the call's main tensor may be. `sample` makes a valid call for each, and for no other.
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    # What else the list of operators should say about dtypes.
    dtype_note: ClassVar[str] = ""
    # The tensors that must be contiguous and aligned. Tests give all others random strides.
    dense: ClassVar[tuple[str, ...]] = ()
    # The tensors whose sizes the `functional` form needs as numbers, since they choose a layout.
    known_shapes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, family: str) -> None:
        self.name, self.family = name, family

    @abc.abstractmethod
    def sample(self, make: "Make") -> Arguments:
        """One small, ordinary call in `make.dtype`, with finite values, that every slot takes."""

    @abc.abstractmethod
    def random(self, draw: "Draw") -> Arguments:
        """Any valid call: odd and empty shapes, every option, and NaN where it has a meaning."""

    @abc.abstractmethod
    def verify(self, a: Values, r: Values) -> None:
        """Computes the reference in float64, and raises `AssertionError` if a result misses it.

        `a` has the arguments before the call, and `r` after it. `r.device` is where it ran.
        """

    def cost(self, a: Values) -> Cost:
        """By default, each tensor is read or written once."""
        return Cost(size_bytes(*(x for name, x in vars(a).items() if name != "meaning")))

    def only_read(self, arguments: Arguments) -> tuple[str, ...]:
        """The tensors that the schema marks as written, but this call does not write."""
        return ()

    def functional_keywords(self, a: Values) -> Arguments:
        """What the `functional` form needs, beside the arguments that it has the same names for."""
        return {}
