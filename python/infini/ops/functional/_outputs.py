"""Allocating outputs. Shapes here need only be right for valid arguments: the operator, which sees
the output last, names whatever is wrong with the others."""

from collections.abc import Sequence

from infini.ops._frameworks import Array, DType, framework_of


def shape_of(array: Array) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ()))


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
    return tuple(result)


def compute(
    operator: str, like: Array, shape: Sequence[int], *arguments: object, dtype: DType = None
) -> Array:
    """Runs `operator(*arguments, out)` with a new `out` of the library and device of `like`."""
    framework = framework_of(operator, like)
    out = framework.empty(like, shape, dtype)
    framework.run(operator, *arguments, out)
    return framework.finish(out)


def compute_many(
    operator: str,
    like: Array,
    outputs: Sequence[tuple[Sequence[int], DType] | None],
    *arguments: object,
    after: Sequence[object] = (),
) -> list[Array]:
    """As `compute`, with a shape and dtype for each output, or `None` if it is not wanted."""
    framework = framework_of(operator, like)
    outs = [None if output is None else framework.empty(like, *output) for output in outputs]
    framework.run(operator, *arguments, *outs, *after)
    return [None if out is None else framework.finish(out) for out in outs]


def change(operator: str, changed: Sequence[Array], *arguments: object) -> None:
    """Runs `operator(*arguments)`, which writes to the arrays in `changed`."""
    framework = framework_of(operator, changed[0])
    framework.run(operator, *arguments)
    framework.changed(*changed)
