"""What has been released stays. `python -m tests.test_interface` adds what is new to the list."""

import importlib
import inspect
from pathlib import Path

from infini import ops
from infini.ops import _declarations, errors

RELEASED = Path(__file__).with_name("interface.txt")
MODULES = ["infini.ops.functional", "infini.ops.transformers"]


def python_signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=inspect.Parameter.empty) for p in parameters]
    return f"{name}{inspect.Signature(plain)}"


def current():
    lines = {s.text for operator in _declarations.native().values() for s in operator.schemas}
    lines.add(python_signature("infini.ops.check_errors", ops.check_errors))
    for name, error in inspect.getmembers(errors, inspect.isclass):
        lines.add(f"infini.ops.{name}({', '.join(base.__name__ for base in error.__bases__)})")
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if not name.startswith("_") and function.__module__.startswith(module.__name__):
                lines.add(python_signature(f"{module.__name__}.{name}", function))
    return lines


def released():
    return set(RELEASED.read_text().splitlines())


def test_nothing_released_is_gone_or_changed():
    assert released() - current() == set()


def test_everything_public_is_listed():
    assert current() - released() == set()


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
