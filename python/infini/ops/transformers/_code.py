"""Reads the code that a module runs, since its class's name proves nothing.

A fingerprint is a hash of a function's syntax, and of the methods and the functions of its own file
that it calls. Comments, annotations and the names of local variables do not count. So two functions
with one fingerprint compute the same, in any model and any version of `transformers`.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from infini.ops.transformers import _stock

_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "ctx", "kind", "type_comment")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> frozenset[CodeType]:
    try:
        return frozenset(_nested(compile(source, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return frozenset()


@functools.lru_cache(maxsize=256)
def _syntax(code: CodeType, file: str) -> ast.FunctionDef | None:
    """`None` unless `file` still holds the source of what runs."""
    lines = linecache.getlines(file)
    if code.co_name == "<lambda>" or code not in _compiled("".join(lines)):
        return None
    text = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
    tree = ast.parse(f"if True:\n{text}" if text[0].isspace() else text)
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)


def _spelled(node: object, renamed: Mapping[str, str]) -> str:
    """As `ast.dump`, but the same in every version of Python."""
    if isinstance(node, list):
        return f"[{','.join(filter(None, (_spelled(each, renamed) for each in node)))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # A docstring.
        return ""
    if isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        return renamed.get(name, name)
    fields = [
        f"{name}={_spelled(value, renamed)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _home(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__"))


def _unwrapped(function: object) -> tuple[object, list[str]]:
    """The function under the decorators of `transformers` and PyTorch, and where those are from."""
    homes = set()
    while _stock.is_stock_decorator(function):
        homes.add(_home(function))
        function = vars(function)["__wrapped__"]
    return function, sorted(homes)


@dataclass
class Reading:
    """What one function, and all that its fingerprint covers, is and uses."""

    owner: type | None
    words: list[str] = field(default_factory=list)
    pins: list[_stock.Pin] = field(default_factory=list)
    """The other functions that were read."""
    called: set[str] = field(default_factory=set)
    """The attributes of `self` that it calls."""
    inspected: set[str] = field(default_factory=set)
    """Those that it uses in any other way."""
    is_complete: bool = True

    @property
    def fingerprint(self) -> str | None:
        digest = hashlib.sha256("\n".join(self.words).encode()).hexdigest()
        return digest[:12] if self.is_complete else None

    def _follow(self, owner: Any, name: str, function: object) -> None:
        if (pin := (owner, name, function)) not in self.pins:
            self.pins.append(pin)
            self.add(function, is_method=owner is self.owner)

    def _add_global(self, name: str, user: FunctionType) -> None:
        value, home = user.__globals__[name], _home(user)
        inner = _unwrapped(value)[0]
        if isinstance(value, ModuleType):
            self.words.append(value.__name__)
        elif not isinstance(inner, FunctionType):
            self.words.append(type(value).__name__)
            self.is_complete &= value is ALL_ATTENTION_FUNCTIONS or value is ACT2FN
        elif _home(inner).startswith("transformers.") and (
            _home(inner) != home or home.startswith("transformers.integrations.")
        ):  # The library's shared functions lead on to the loaders of its kernels.
            self.words.append(f"{_home(inner)}.{inner.__code__.co_name}")
        else:
            self._follow(sys.modules.get(home), name, value)

    def _add_attributes(self, tree: ast.FunctionDef) -> None:
        callees = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                (self.called if node in callees else self.inspected).add(node.attr)
                member = inspect.getattr_static(self.owner, node.attr, None)
                if isinstance(member, FunctionType):
                    self._follow(self.owner, node.attr, member)
                elif hasattr(member, "__get__"):  # Such as a property in place of a weight.
                    self.words.append(type(member).__name__)

    def add(self, function: object, *, is_method: bool) -> None:
        function, decorators = _unwrapped(function)
        if not isinstance(function, FunctionType) or not is_at_home(function):
            self.is_complete = False
            return
        code = function.__code__
        if (tree := _syntax(code, code.co_filename)) is None:
            self.is_complete = False
            return
        # `super()` and closures bring in code that the syntax does not show.
        self.is_complete &= not code.co_freevars
        # Callers name parameters, but hardly the only input of a module.
        parameters = len(inspect.signature(function).parameters)
        kept = 1 if is_method and parameters == 2 else parameters
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        stored = [node.id for node in names if isinstance(node.ctx, ast.Store)]
        variables = dict.fromkeys([*code.co_varnames[:parameters], *stored])
        renamed = {name: f"${i}" for i, name in enumerate(variables) if i >= kept}
        self.words += [*decorators, _spelled([tree.args, *tree.body], renamed)]
        annotations = [tree.returns, *(getattr(n, "annotation", None) for n in ast.walk(tree))]
        unread = {node for each in annotations if each for node in ast.walk(each)}
        unread |= {node for each in tree.decorator_list for node in ast.walk(each)}
        for name in sorted({node.id for node in names if node not in unread} - variables.keys()):
            if name in function.__globals__:
                self._add_global(name, function)
        if is_method:
            self._add_attributes(tree)


def is_at_home(function: FunctionType) -> bool:
    """Whether the globals of `function` are those of an imported module, where pins can watch."""
    return getattr(sys.modules.get(_home(function)), "__dict__", None) is function.__globals__


def read(function: object, owner: type | None = None) -> Reading:
    """Of a function, or of a method of `owner`."""
    reading = Reading(owner)
    reading.add(function, is_method=owner is not None)
    return reading
