"""How our classes and functions take the place of vLLM's."""

from collections.abc import Callable, Iterable
from typing import Any


def extend(stock_classes: Iterable[Any], mixin: type) -> None:
    """Makes vLLM build each of these layers with `mixin` in front, through `register_oot`.

    The subclass keeps the stock name, by which quantized checkpoints choose their layers.
    """
    for stock in stock_classes:
        ours: Any = type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})
        stock.register_oot(ours)
        # That call renamed it, but users turn vLLM's operators on and off by the stock name.
        ours.name = stock.name


def patch(owner: Any, name: str, replacement: object) -> None:
    """Replaces an attribute of vLLM's, for want of an extension point. The manual lists each."""
    getattr(owner, name)  # A name that vLLM has dropped must not go unnoticed.
    setattr(owner, name, replacement)


def substitute(ours: type, is_wanted: Callable[..., bool]) -> None:
    """Makes the base class of `ours` build `ours`, if `is_wanted` agrees to the call's keywords.

    Unlike a patch of the class's name, this reaches the modules that have already imported it.
    """
    (stock,) = ours.__bases__

    def new(cls: type, *_: Any, **keywords: Any) -> object:
        return object.__new__(ours if cls is stock and is_wanted(**keywords) else cls)

    patch(stock, "__new__", staticmethod(new))
