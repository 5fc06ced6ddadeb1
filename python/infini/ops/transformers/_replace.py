"""Puts our code in place of the `forward` of one module, and takes it out again."""

import copy
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from infini.ops.transformers import _stock

_ATTRIBUTES = ("forward", "__getstate__", "__deepcopy__", "_replicate_for_data_parallel")


def _has_stock_methods(module: nn.Module, methods: tuple[_stock.Pin, ...]) -> bool:
    return all(_stock.is_method(getattr(module, name), function) for _, name, function in methods)


def make_forward(
    cls: type[nn.Module],
    pins: tuple[_stock.Pin, ...],
    accelerated: Callable[..., Any],
    inputs: int | None,
) -> Callable[..., Any]:
    """A `forward` that tries `accelerated`, which may decline by returning `None`. Whatever code
    the module's class has at the time runs then, and whenever that code is not stock."""
    methods = tuple(pin for pin in pins if pin[0] is cls and pin[1] != "forward")

    # A user's wrapper may hold this method, and pickle saves a method by its function's name.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            type(self) is cls
            and _stock.are_unpatched(pins)
            and (inputs is None or (len(args) == inputs and not kwargs))
            and (not methods or _has_stock_methods(self, methods))
        ):
            out = accelerated(self, *args, **kwargs)
            if out is not None:
                return out
        return type(self).forward(self, *args, **kwargs)

    # `torch.compile` limits the compilations of a code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    vars(forward)["__signature__"] = inspect.signature(cls.forward)
    return forward


def _is_ours(value: object) -> bool:
    function = value.__func__ if isinstance(value, MethodType) else None
    return getattr(function, "__globals__", None) is globals()


def _stock_state(module: nn.Module) -> dict[str, Any]:
    """What pickle and `copy.copy` take: a stock module, which loads where we are not installed."""
    state = type(module).__getstate__(module)
    ours = [name for name in _ATTRIBUTES if _is_ours(state.get(name))]
    return {name: value for name, value in state.items() if name not in ours}


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> Any:
    """A deep copy stays accelerated, so it cannot go through `_stock_state`."""
    cls = type(module)
    if hasattr(cls, "__deepcopy__"):  # Parametrizing a module gives it such a class.
        return cls.__deepcopy__(module, memo)
    twin = memo[id(module)] = cls.__new__(cls)
    twin.__setstate__(copy.deepcopy(cls.__getstate__(module), memo))
    return twin


def _stock_replica(module: nn.Module) -> Any:
    """`nn.DataParallel` copies attributes, which would leave ours bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    restore(replica)
    return replica


def is_replaced(module: nn.Module) -> bool:
    return _is_ours(vars(module).get("forward"))


def replace(module: nn.Module) -> None:
    vars(module).update(
        forward=MethodType(_stock.CLASSES[type(module)].forward, module),
        __getstate__=MethodType(_stock_state, module),
        __deepcopy__=MethodType(_deep_copy, module),
        _replicate_for_data_parallel=MethodType(_stock_replica, module),
    )


def restore(module: nn.Module) -> None:
    """Undoes `replace`. A `forward` that the user has set since then stays."""
    for name in _ATTRIBUTES:
        if _is_ours(vars(module).get(name)):
            delattr(module, name)
