"""One record for each native operator: a sample call, a random call, a reference and its cost.

`python -m infini.ops check`, the property tests, `opcheck`, the tests of `functional`, the list of
operators and the benchmarks all read them. They are in the package because `check` runs from a
wheel, and so they import nothing but PyTorch and NumPy. A vendor's PyTorch may be years old: name
a recent dtype, such as fp8, only inside the function that needs it.
"""

import functools
import importlib
import inspect
import pkgutil

from infini.ops import _declarations
from infini.ops._records.compare import assert_close, assert_same_bits, require
from infini.ops._records.device import TorchDevice
from infini.ops._records.draw import Draw, extremes
from infini.ops._records.record import Arguments, Call, Cost, Record, Values, size_bytes
from infini.ops._records.sample import TOKENS, WIDTH, Make
from infini.ops._records.tensors import ALL_DTYPES, FLOATS, INTEGERS, poisoned

__all__ = [
    "ALL_DTYPES",
    "FLOATS",
    "INTEGERS",
    "TOKENS",
    "WIDTH",
    "Arguments",
    "Call",
    "Cost",
    "Draw",
    "Make",
    "Record",
    "TorchDevice",
    "Values",
    "assert_close",
    "assert_same_bits",
    "extremes",
    "poisoned",
    "records",
    "require",
    "size_bytes",
]


@functools.cache
def records() -> dict[str, Record]:
    """By operator name: every public subclass of `Record` in the folders of the families."""
    names = {_declarations.class_name(name): name for name in _declarations.native()}
    found: dict[str, Record] = {}
    for entry in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(entry.name)
        for title, cls in inspect.getmembers(module, inspect.isclass):
            if not issubclass(cls, Record) or cls is Record:
                continue
            if cls.__module__ != entry.name or title.startswith("_"):
                continue
            if title not in names or names[title] in found:
                raise LookupError(f"{entry.name}.{title} is not the one record of an operator")
            family = entry.name.removeprefix(f"{__name__}.").partition(".")[0]
            found[names[title]] = cls(names[title], family)
    return found
