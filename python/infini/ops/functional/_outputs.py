"""Allocating outputs. Shapes here need only be right for valid arguments: the operator, which sees
the output last, names whatever is wrong with the others.

Under a tracer a size may depend on data, like the number of tokens routed to an expert. So branch
on ranks and options, and on a size only through `is_known`.
"""

from collections.abc import Sequence

from infini.ops._frameworks import Array, DType, framework_of, is_imported
from infini.ops.errors import ArgumentError

# No size is symbolic before something has imported this.
_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"

FP8 = "float8_e4m3fn"
SCALE_GROUP = 128


def shape_of(array: Array) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ()))


def is_known(condition: bool) -> bool:
    """Whether a condition on sizes holds for certain. One that a tracer cannot tell does not."""
    if is_imported(_SYMBOLIC_SHAPES):
        import torch

        if isinstance(condition, (bool, torch.SymBool)):
            certain: bool = torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
            return certain
    return bool(condition)


def is_same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Sizes that a tracer cannot compare count as equal, and its program checks that they are."""
    if len(first) != len(second):
        return False
    for one, other in zip(first, second, strict=True):
        if is_known(one != other):
            return False
        if not is_known(one == other):
            import torch

            torch._check(one == other)
    return True


def _broadcast_size(one: int, other: int) -> int:
    if is_known(one == 1):
        return other
    if is_known(one != 1) or is_known(other == 1) or is_known(one == other):
        return one
    if is_known(other != 1):
        return other
    import torch

    # Either may turn out to be 1. The result is the larger, unless the other is 0.
    size: int = torch.sym_max(one, other) * torch.sym_min(torch.sym_min(one, other), 1)
    return size


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = list(shapes[0])
    for shape in shapes[1:]:
        for axis in range(-1, -len(shape) - 1, -1):
            if -axis > len(result):
                result.insert(0, shape[axis])
            else:
                result[axis] = _broadcast_size(result[axis], shape[axis])
    return tuple(result)


def full(like: Array, shape: Sequence[int], value: float, dtype: DType = None) -> Array:
    """An operator's input that holds one number, in the library and on the device of `like`."""
    framework = framework_of("fill", like)
    out = framework.empty(like, shape, dtype)
    framework.run("fill", out, value, out)
    return out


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


def compute_quantized(
    operator: str,
    like: Array,
    shape: Sequence[int],
    *arguments: object,
    dtype: DType,
    scale: Array | None,
    granularity: str,
    column_major_scales: bool,
) -> tuple[Array, Array]:
    """Runs `operator(*arguments, out, scale_out)`, and gives `out` and its scales, old or new."""
    groups = [(width + SCALE_GROUP - 1) // SCALE_GROUP for width in shape[-1:]]
    shapes = {"tensor": (1,), "token": (*shape[:-1], 1), "group": (*shape[:-1], *groups)}
    if granularity not in shapes:
        raise ArgumentError(
            f'{operator}: granularity must be "tensor", "token" or "group", got {granularity!r}'
        )
    if scale is not None:
        return compute_many(operator, like, [(shape, dtype), None], *arguments)[0], scale
    framework = framework_of(operator, like)
    out = framework.empty(like, shape, dtype)
    if granularity == "group" and column_major_scales and groups:
        # A traced graph would show `like` as read by this call, which keeps it from being fused.
        scale_out = framework.empty_column_major(out, shapes[granularity], "float32")
    else:
        scale_out = framework.empty(like, shapes[granularity], "float32")
    framework.run(operator, *arguments, out, scale_out)
    return framework.finish(out), framework.finish(scale_out)


def require_scale_group(function: str, group_size: int) -> None:
    if group_size != SCALE_GROUP:
        raise ArgumentError(f"{function}: group_size must be {SCALE_GROUP}, got {group_size}")


def change(operator: str, changed: Sequence[Array], *arguments: object) -> None:
    """Runs `operator(*arguments)`, which writes to the arrays in `changed`."""
    framework = framework_of(operator, changed[0])
    framework.run(operator, *arguments)
    framework.changed(*changed)
