"""The operators' C++ declarations, which everything on the Python side derives from."""

import functools
import re
from typing import NamedTuple

from infini.ops import _core


class Parameter(NamedTuple):
    name: str
    type: str  # In PyTorch's notation, such as `Tensor(a!)?`.
    default: str  # As Python source; empty if there is none.

    @property
    def plain_type(self) -> str:
        return re.sub(r"\(.*\)", "", self.type)

    @property
    def is_mutable(self) -> bool:
        return "!" in self.type


class Schema(NamedTuple):
    text: str
    parameters: tuple[Parameter, ...]


class Declaration(NamedTuple):
    name: str
    schemas: tuple[Schema, ...]
    comment: str

    @property
    def deprecation(self) -> str:
        """The deprecation notice on one line; empty for a current operator."""
        notice = self.comment.partition("\\deprecated")[2].partition("\n\n")[0]
        return " ".join(notice.split())

    def signatures(self) -> list[str]:
        return [
            f"{self.name}({', '.join(map(_parameter_text, schema.parameters))})"
            for schema in self.schemas
        ]

    def docstring(self) -> str:
        return (
            "\n".join(self.signatures())
            + "\n\n"
            + self.comment.replace("\\deprecated", "Deprecated:")
            + "\nAlso takes the keywords `stream`, `implementation_index` and `workspace`,"
            + " and returns None."
        ).lstrip()


def _parameter_text(parameter: Parameter) -> str:
    default = f" = {parameter.default}" if parameter.default else ""
    return f"{parameter.name}: {parameter.plain_type}{default}"


def class_name(name: str) -> str:
    return "".join(part.capitalize() for part in name.split("_"))


@functools.cache
def native() -> dict[str, Declaration]:
    """Every operator with a public header, by name."""
    return {
        name: Declaration(
            name,
            tuple(Schema(text, tuple(Parameter(*p) for p in rows)) for text, rows in schemas),
            comment,
        )
        for name, (schemas, comment) in _core.operators().items()
    }


def is_alias(name: str) -> bool:
    """Whether an operator only keeps an older interface to another one alive.

    That is so for a deprecated one, and for an `_infinilm` one unless a deprecation notice sends
    users to it. An alias has no `functional` form, and `check` leaves it out.
    """
    is_successor = any(f"`{name}`" in other.deprecation for other in native().values())
    return bool(native()[name].deprecation) or (name.endswith("_infinilm") and not is_successor)


def functional_name(name: str) -> str:
    """What `functional` calls an operator that is no alias."""
    return name.removesuffix("_infinilm")
