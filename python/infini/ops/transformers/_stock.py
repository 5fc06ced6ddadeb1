"""Tells stock code, as PyTorch and `transformers` ship it, from what a user has changed.

We may do the work of a function only while nobody has patched it, and skip the call of a module
only while nobody would notice. Hooks, patches and adapters come at any time, so each call asks.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from infini.ops.transformers import _operands

Pin = tuple[Any, str, object]
"""A class or Python module, one of its attributes, and the stock function that belongs there."""


@dataclass(frozen=True)
class StockClass:
    """What we rely on in a class of module."""

    name: str
    """Its key in `_kinds.KINDS`."""
    kind: str
    """That of the kind whose place it may take in a parent."""
    pins: tuple[Pin, ...]
    """Its `__call__`, its `forward`, and the functions that this calls."""
    children: dict[str, str]
    """The kind of each module that its `forward` calls, by name."""
    parameters: tuple[str, ...]
    names: frozenset[str]
    """The attributes and globals that its `forward` reads."""
    source: Any
    """The Python module that defines it."""
    forward: Callable[..., Any]
    """What its instances run in an accelerated model."""
    check: Callable[[Any], bool] | None = None
    """Whether an instance computes what its class is known for, if its attributes decide that."""


CLASSES: dict[type, StockClass] = {}
"""One entry for each stock class that `accelerate` has met."""

CALL = nn.Module._wrapped_call_impl  # The stock `__call__`, whatever has been put there since.


def is_stock_decorator(function: object) -> TypeGuard[FunctionType]:
    """Whether `function` is what a decorator of `transformers` or PyTorch made of another."""
    if not isinstance(function, FunctionType) or not hasattr(function, "__wrapped__"):
        return False
    origin: str = function.__globals__.get("__name__", "")
    return origin.startswith(("transformers.", "torch.utils._contextlib"))


def _is_stock(function: object, home: str, name: str) -> bool:
    # `functools.wraps` gives a patch its target's `__name__` and `__module__`, so we read neither.
    if isinstance(function, FunctionType):
        if wrapped := getattr(function, "__wrapped__", None):
            return is_stock_decorator(function) and _is_stock(wrapped, home, name)
        return function.__globals__.get("__name__") == home and function.__code__.co_name == name
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    # Where the `kernels` package is installed, `transformers` wraps some functions in its objects.
    return type(function).__module__.startswith("kernels.")


def pin(owner: Any, name: str) -> Pin:
    """Pins function `name` of a class or Python module. If it is patched, the pin never holds."""
    if inspect.isclass(owner):
        home = next(base.__module__ for base in owner.__mro__ if name in vars(base))
    else:
        home = owner.__name__
    function = inspect.getattr_static(owner, name)
    return owner, name, function if _is_stock(function, home, name) else None


def are_unpatched(pins: Iterable[Pin]) -> bool:
    for owner, name, function in pins:  # noqa: SIM110  (A generator would double the cost.)
        if getattr(owner, name) is not function:
            return False
    return True


def is_method(method: object, function: object) -> bool:
    # Under `torch.compile`, `getattr` with a default never finds `__func__`.
    return type(method) is MethodType and method.__func__ is function


def _are_plain(modules: Mapping[str, Any], kinds: Mapping[str, str], dtype: torch.dtype) -> bool:
    # This runs for every layer of every step, and compiled, each value that it reads is a guard.
    # So it reads `__dict__`, past `Module.__getattr__`, and checks a run of one class only once.
    cls: Any = None
    stock: Any = None
    for name, kind in kinds.items():
        module: Any = modules.get(name)
        if type(module) is not cls:
            cls = type(module)
            stock = CLASSES.get(cls)
            if stock is None or not are_unpatched(stock.pins):
                return False
        state = module.__dict__
        if stock.kind != kind or state["_forward_hooks"] or state["_forward_pre_hooks"]:
            return False
        forward = module.forward  # The compiler would not guard `state["forward"]`.
        if (
            type(forward) is not MethodType
            or forward.__func__ is not stock.forward
            or forward.__self__ is not module
        ):
            return False
        if stock.check is not None and not stock.check(module):
            return False
        if stock.children and not _are_plain(state["_modules"], stock.children, dtype):
            return False
        for parameter in stock.parameters:
            each = state["_parameters"].get(parameter, False)  # A missing one is not `None`.
            if each is not None and (type(each) not in _operands.TYPES or each.dtype is not dtype):
                return False
    return True


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_plain(module: object, kind: str, dtype: torch.dtype) -> bool:
    """Whether `module` is of this `kind`, has no hooks, and runs only code that we know, on
    ordinary parameters of `dtype`. So must all that it calls."""
    return not has_global_hooks() and _are_plain({kind: module}, {kind: kind}, dtype)


def has_plain_children(module: nn.Module, dtype: torch.dtype) -> bool:
    children = CLASSES[type(module)].children
    return not has_global_hooks() and _are_plain(module._modules, children, dtype)
