"""Operators for LLM inference. Each writes into outputs that the caller has allocated.

Every operator is a function, such as `rms_norm`, and a class, such as `RmsNorm`.
"""

# Operators such as `max` and `sum` become globals here, so this file uses no built-in that they
# could hide.

import typing as _typing

from infini.ops import _operators
from infini.ops._devices import check_errors as check_errors
from infini.ops._operators import Operator as Operator
from infini.ops._packed import packed_row_size as packed_row_size
from infini.ops.errors import ArgumentError as ArgumentError
from infini.ops.errors import ArgumentTypeError as ArgumentTypeError
from infini.ops.errors import BackendError as BackendError
from infini.ops.errors import BadIndexError as BadIndexError
from infini.ops.errors import Error as Error
from infini.ops.errors import OutOfMemoryError as OutOfMemoryError
from infini.ops.errors import UnsupportedError as UnsupportedError

if _typing.TYPE_CHECKING:
    from infini.ops._aten import *  # noqa: F403  (The build writes both of these stubs.)
    from infini.ops._native import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name == "__all__":
        # Not the submodules: `torch` and `transformers` would hide the packages of those names.
        classes_and_functions = [name for name, value in globals().items() if callable(value)]
        return sorted({n for n in (*classes_and_functions, *_operators.names()) if n[0] != "_"})
    found = _operators.find(name)
    if found is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_operators.names()})
