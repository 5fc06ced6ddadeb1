"""What has been released stays. `python -m tests.test_interface` adds what is new to the list.

A line of `interface.txt` is never changed or removed. It is kept by today's signature of its name,
which may have gained optional parameters after all of its inputs, and may accept `None` in more
places. The calls that the line allowed must also still find their way.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from infini import ops
from infini.ops import _declarations, errors
from infini.ops._declarations import Parameter, Schema
from infini.ops.torch import _overloads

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


def name_of(line):
    return line.partition("(")[0]


def is_schema(line):
    return line.endswith("-> ()")


def parse_schema(line):
    inside = line.partition("(")[2].removesuffix(") -> ()")
    rows = re.findall(r"(\S+) (\w+)(?:=(\[.*?\]|[^,]*))?(?:, |$)", inside)
    return Schema(line, tuple(Parameter(name, kind, default) for kind, name, default in rows))


def count_outputs(parameters):
    """How many mutable parameters end the list."""
    flags = [parameter.is_mutable for parameter in reversed(parameters)]
    return [*flags, False].index(False)


def keeps_parameter(old, new):
    same_type = new.type in (old.type, f"{old.type}?")
    return new.name == old.name and same_type and old.default in ("", new.default)


def keeps_schema(old, new):
    old, new = parse_schema(old).parameters, parse_schema(new).parameters
    names = {parameter.name for parameter in old}
    kept = [parameter for parameter in new if parameter.name in names]
    inputs = len(old) - count_outputs(old)
    return (
        len(kept) == len(old)
        and all(map(keeps_parameter, old, kept))
        and all(parameter.name in names for parameter in new[:inputs])
        and all(parameter.default for parameter in new if parameter.name not in names)
    )


def python_parameters(line):
    """The positional ones, the keyword-only ones and the starred ones, with their defaults."""
    found = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults

    def pairs(names, values):
        return [(n.arg, v and ast.unparse(v)) for n, v in zip(names, values, strict=True)]

    starred = [bool(found.vararg), bool(found.kwarg)]
    return pairs(found.args, defaults), pairs(found.kwonlyargs, found.kw_defaults), starred


def keeps_function(old, new):
    (*old_lists, old_starred), (*new_lists, new_starred) = map(python_parameters, (old, new))
    return old_starred == new_starred and all(
        len(now) >= len(before)
        and all(a[0] == b[0] and a[1] in (None, b[1]) for a, b in zip(before, now, strict=False))
        and all(default for _, default in now[len(before) :])
        for before, now in zip(old_lists, new_lists, strict=True)
    )


def keeps(old, new):
    return (keeps_schema if is_schema(old) else keeps_function)(old, new)


def test_nothing_released_is_gone_or_changed():
    today = {name_of(line): line for line in current()}
    assert not [
        line
        for line in released()
        if name_of(line) not in today or not keeps(line, today[name_of(line)])
    ]


def test_everything_public_is_listed():
    assert current() - released() == set()


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("f(Tensor x, Tensor(a!) out)", "f(Tensor x, Tensor(a!) out, int[] n=[1, 2])", True),
        ("f(Tensor x, Tensor(a!) out)", "f(Tensor x, Tensor? y=None, Tensor(a!) out)", True),
        ("f(Tensor x, Tensor(a!) out)", "f(Tensor? x, Tensor(a!) out)", True),
        ("f(Tensor x, Tensor(a!) out)", "f(Tensor x, Tensor? y, Tensor(a!) out)", False),
        ("f(Tensor x, Tensor(a!) out)", "f(int n=0, Tensor x, Tensor(a!) out)", False),
        ("f(Tensor x, Tensor(a!) out)", "f(Tensor y, Tensor(a!) out)", False),
        ("f(Tensor? x, Tensor(a!) out)", "f(Tensor x, Tensor(a!) out)", False),
        ("f(int n=0, Tensor(a!) out)", "f(int n=1, Tensor(a!) out)", False),
        ("f(int m, int n, Tensor(a!) out)", "f(int n, int m, Tensor(a!) out)", False),
        ("f(x, *, a=1)", "f(x, y=None, *, a=1, b=2)", True),
        ("f(x, y)", "f(x, y=None)", True),
        ("f(x)", "f(x, y)", False),
        ("f(x, y=1)", "f(x, z=0, y=1)", False),
        ("f(x, y=1)", "f(x, *, y=1)", False),
        ("f(x, y=1)", "f(x, y=2)", False),
    ],
)
def test_what_keeps_a_line(old, new, is_kept):
    result = " -> ()" if "!" in old else ""
    assert keeps(old + result, new + result) == is_kept


def placeholder(parameter, tensor):
    if parameter.plain_type.startswith("Tensor"):
        return [tensor(parameter)] if "[" in parameter.plain_type else tensor(parameter)
    if "[" in parameter.type:
        return [1, 1]
    values = {"bool": True, "float": 0.5, "str": "text", "ScalarType": torch.float32}
    return values.get(parameter.type.rstrip("?"), 2)


def call_forms(parameters):
    """The parameters of each call that passes all by position, in Python or in C++."""
    yield parameters
    end = len(parameters) - count_outputs(parameters)
    for count in reversed(range(end)):
        if not parameters[count].default:
            break
        yield parameters[:count] + parameters[end:]


def binds(name, *arguments, **keywords):
    """Whether the call reaches the operator's own checks, with each output in an output's place."""
    try:
        getattr(ops, _declarations.class_name(name))(*arguments, **keywords)
    except ops.Error as error:
        return "-> ()" not in str(error) and "read-only" not in str(error)
    return True


def array(parameter):
    # Their rank tells the two orders of `reshape_and_cache_flash` apart.
    values = np.zeros([2] * (4 if parameter.name.endswith("_cache") else 1), np.float32)
    values.flags.writeable = parameter.is_mutable
    return values


SCHEMAS = [pytest.param(parse_schema(s), id=name_of(s)) for s in sorted(released()) if is_schema(s)]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_released_call_binds(schema):
    """Python and C++ share the code that matches a call to a schema."""
    name = name_of(schema.text).partition(".")[0]
    for form in call_forms(schema.parameters):
        arguments = {parameter.name: placeholder(parameter, array) for parameter in form}
        assert binds(name, *arguments.values()), list(arguments)
        assert binds(name, **arguments), list(arguments)


def test_a_call_that_does_not_bind_is_noticed():
    x, out = (array(Parameter("", kind, "")) for kind in ("Tensor", "Tensor(a!)"))
    assert binds("rms_norm", x, x, out)
    assert not binds("rms_norm", x, out)
    assert not binds("rms_norm", x, out, x)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_released_call_binds_in_torch_ops(schema):
    """By the operator's name, and by the overload's, which is what a saved program holds."""
    packet = getattr(torch.ops.infini, name_of(schema.text).partition(".")[0])
    for overload, parameters in _overloads(schema):
        registered = getattr(packet, overload or "default")
        names = [argument.name for argument in registered._schema.arguments]
        assert names[: len(parameters)] == [parameter.name for parameter in parameters]
        for form in (parameters, [parameter for parameter in parameters if not parameter.default]):
            arguments = [placeholder(p, lambda _: torch.empty(2, device="meta")) for p in form]
            registered(*arguments)
            packet(*arguments)


@pytest.mark.parametrize(
    ("name", "overloads"),
    [
        ("rms_norm", {"short": "x out", "": "x eps out", "with_shift": "x eps shift out"}),
        ("new.form", {"form": "x out", "form_with_eps": "x eps out"}),
    ],
)
def test_torch_overloads_keep_their_names_when_a_schema_gains_a_default(name, overloads):
    schema = parse_schema(f"{name}(Tensor x, float eps=1, float shift=0, Tensor(a!) out) -> ()")
    found = {key: " ".join(p.name for p in parameters) for key, parameters in _overloads(schema)}
    assert overloads.items() <= found.items()


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
