"""Runs a module's own `forward`, with our functions in place of those that we know.

That is right whatever else the code does, so it serves any attention that goes through
`AttentionInterface`, and any recurrent layer on the functions of `transformers`. The code is a copy
that reads a few globals by other names. Only those names are added to its Python module.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from transformers import AttentionInterface

from infini.ops.transformers import _attention, _code, _known, _recurrent, _stock

_PREFIX = "_infini_"


class _Swap(NamedTuple):
    ours: Callable[..., Any]
    """It takes the stock function's arguments, and declines by returning `None`."""
    torch_functions: tuple[str, ...] = ()
    """Those of `torch.nn.functional` whose work it does."""


SWAPS = {
    "convolution": _Swap(_recurrent.convolution, ("conv1d",)),
    "convolution step": _Swap(_recurrent.convolution_step, ("conv1d",)),
    "delta rule": _Swap(_recurrent.delta_rule),
    "eager attention with sinks": _Swap(_attention.eager_with_sinks, ("softmax",)),
}


def trying(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `stock` where `ours` declines."""

    def function(*args: Any, **kwargs: Any) -> Any:
        out = ours(*args, **kwargs)
        return stock(*args, **kwargs) if out is None else out

    return function


class _Interface:
    """The functions of a model's `AttentionInterface`, with ours for the stock "sdpa"."""

    def __init__(self, stock: AttentionInterface) -> None:
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def __iter__(self) -> Iterator[str]:
        yield from self.stock

    def __contains__(self, name: str) -> bool:
        return name in self.stock

    def __getitem__(self, name: str) -> Any:
        return _attention.in_place_of(self.stock[name])

    def get_interface(self, name: str, default: Any) -> Any:
        return _attention.in_place_of(self.stock.get_interface(name, default))


class OwnCode(NamedTuple):
    forward: Callable[..., Any]
    pins: tuple[_stock.Pin, ...]
    swapped: frozenset[str]
    """Keys of `SWAPS`, and "attention"."""


def _read_only_globals(function: FunctionType) -> list[str]:
    """Code has one table of names for globals and attributes, so we can rename only these."""
    uses = [each for each in dis.get_instructions(function) if each.opcode in dis.hasname]
    others = {each.argval for each in uses if each.opname != "LOAD_GLOBAL"}
    return sorted(({each.argval for each in uses} - others) & function.__globals__.keys())


def _renaming(function: FunctionType, names: Mapping[str, str]) -> FunctionType:
    """A copy of `function`, decorators included, that reads some globals by other names."""
    code, cells = function.__code__, function.__closure__
    if _stock.is_stock_decorator(function):
        inner = vars(function)["__wrapped__"]
        renamed = CellType(_renaming(inner, names))
        cells = tuple(renamed if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        code = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def of(cls: type[nn.Module]) -> OwnCode | None:
    """`None` unless the `forward` of `cls`, which is not patched, calls something that we know."""
    forward = inspect.getattr_static(cls, "forward")
    body = inspect.unwrap(forward)
    if not isinstance(body, FunctionType) or not _code.is_at_home(body):
        return None
    source = sys.modules[body.__globals__["__name__"]]
    names: dict[str, str] = {}
    pins: list[_stock.Pin] = []
    swapped = set()
    for name in _read_only_globals(body):
        stock = getattr(source, name)
        stand_in: object
        if type(stock) is AttentionInterface:
            kind, stand_in = "attention", _Interface(stock)
        elif known := _known.FUNCTIONS.get((reading := _code.read(stock)).fingerprint or ""):
            kind, swap = known.kind, SWAPS[known.kind]
            stand_in = trying(swap.ours, stock)
            pins += reading.pins
            pins += [_stock.pin(nn.functional, each) for each in swap.torch_functions]
        else:
            continue
        # A later patch is another object, and must not change what this copy calls.
        names[name] = f"{_PREFIX}{name}_{id(stock):x}"
        vars(source).setdefault(names[name], stand_in)
        pins.append((source, name, stock))
        swapped.add(kind)
    return OwnCode(_renaming(forward, names), tuple(pins), frozenset(swapped)) if names else None
