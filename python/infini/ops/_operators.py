"""Builds each operator's function and class from its declaration, on first use."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from infini.ops import _core, _declarations, _devices, _torch_backend
from infini.ops._declarations import Declaration, class_name


class Operator:
    """`op = Op(*args)` checks the arguments without running; `op(*args)` runs."""

    _name: ClassVar[str]
    _check: ClassVar[Callable[..., None]]
    _run: ClassVar[Callable[..., None]]

    def __init__(self, *args: Any, implementation_index: int | None = None, **kwargs: Any) -> None:
        type(self)._check(*args, implementation_index=implementation_index, **kwargs)
        self._slot = implementation_index

    def __call__(self, *args: Any, implementation_index: int | None = None, **kwargs: Any) -> None:
        slot = self._slot if implementation_index is None else implementation_index
        type(self)._run(*args, implementation_index=slot, **kwargs)

    @classmethod
    def active_implementation_indices(cls, device: object) -> list[int]:
        """The slots that can run on `device`, ascending; none if the device is absent.

        It loads the PyTorch backend, if that is built: nothing else shows whether its slots work.
        """
        platform, index = _devices.parse(device)
        if (index or 0) >= _core.device_count(platform):
            return []
        return _core.active_slots(cls._name, platform)

    @staticmethod
    def clear_cache() -> None:
        """Frees idle scratch memory. It is always safe."""
        _core.clear_caches()


@functools.cache
def declarations() -> dict[str, Declaration]:
    return _torch_backend.declarations() | _declarations.native()


@functools.cache
def _by_class_name() -> dict[str, str]:
    return {class_name(name): name for name in declarations()}


def names() -> list[str]:
    return [*declarations(), *_by_class_name()]


@functools.cache
def _function(name: str) -> Callable[..., None]:
    declaration = declarations()[name]
    warning = declaration.deprecation and f"{name} is deprecated. {declaration.deprecation}"
    function = _core.make_function(name, declaration.docstring(), warning, False)
    return _torch_backend.adapted(name, function)


@functools.cache
def _class(name: str) -> type[Operator]:
    members = {
        "__doc__": declarations()[name].docstring(),
        "__module__": "infini.ops",
        "_name": name,
        "_check": _torch_backend.adapted(name, _core.make_function(name, "", "", True)),
        "_run": _function(name),
    }
    return type(class_name(name), (Operator,), members)


def find(name: str) -> object | None:
    """The function or the class with this name."""
    if name in declarations():
        return _function(name)
    if name in _by_class_name():
        return _class(_by_class_name()[name])
    return None
