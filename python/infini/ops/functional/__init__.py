"""The operators as functions that allocate their outputs and return them.

Signatures and defaults are those of PyTorch, vLLM, FlashAttention or FlashInfer, as each function
says. A result has the array type of the inputs: PyTorch, NumPy, CuPy or JAX. Arguments are checked
by the operator that is called, and dtypes are never promoted.
"""

import importlib as _importlib
import inspect as _inspect
import pkgutil as _pkgutil
import typing as _typing

if _typing.TYPE_CHECKING:
    from infini.ops.functional._attention import *  # noqa: F403
    from infini.ops.functional._cache import *  # noqa: F403
    from infini.ops.functional._elementwise import *  # noqa: F403
    from infini.ops.functional._experts import *  # noqa: F403
    from infini.ops.functional._norm import *  # noqa: F403
    from infini.ops.functional._product import *  # noqa: F403
    from infini.ops.functional._recurrent import *  # noqa: F403
    from infini.ops.functional._sampling import *  # noqa: F403
    from infini.ops.functional._softmax import *  # noqa: F403


def _discover() -> dict[str, object]:
    """The public functions that the module of each family defines."""
    found: dict[str, object] = {}
    for family in _pkgutil.iter_modules(__path__):  # noqa: F405
        if family.name != "_outputs":
            module = _importlib.import_module(f"{__name__}.{family.name}")
            for name, function in _inspect.getmembers(module, _inspect.isfunction):
                if function.__module__ == module.__name__ and not name.startswith("_"):
                    found[name] = function
    return found


if not _typing.TYPE_CHECKING:  # An `__all__` that it cannot read would hide them from a checker.
    _FUNCTIONS = _discover()
    globals().update(_FUNCTIONS)
    __all__ = sorted(_FUNCTIONS)
