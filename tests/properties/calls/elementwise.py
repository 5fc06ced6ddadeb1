import math
from functools import partial

import torch

from tests.ops.elementwise.test_activations import FORWARDS, FUNCTIONS, silu
from tests.ops.elementwise.test_arithmetic import SIGNED
from tests.ops.elementwise.test_copies import DTYPES, assert_same_numbers
from tests.properties.draw import extremes, poisoned
from tests.support import FLOATS, assert_close, assert_same_bits

NOT_FINITE = math.nan, math.inf, -math.inf


def arithmetic(draw, adds):
    dtype, shape = draw.float_dtype(torch.float64, *SIGNED, torch.uint8), draw.shape()
    shapes = draw.broadcasting_to(shape), draw.broadcasting_to(shape)
    x, y = (draw.values(one, dtype, (*NOT_FINITE, -0.0, 300)) for one in shapes)
    if draw.flag():
        x = x.expand(shape)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    alpha = draw.one_of(1, 2, 0, -0.5 if dtype.is_floating_point else 3)
    expected = x.to(wide) + alpha * y.to(wide) if adds else x.to(wide) * y.to(wide)
    arguments = {"input": x, "other": y, "out": poisoned(expected.shape, dtype)}
    return arguments | ({"alpha": alpha} if adds else {}), lambda r: assert_close(r.out, expected)


def activation(draw, name):
    rows = [row for row in FUNCTIONS + FORWARDS if row[0] == name]
    _, options, formula, cancelling = draw.one_of(*rows)
    dtype, shape = draw.float_dtype(torch.float64), draw.shape()
    x = draw.values(shape, dtype, (math.nan, math.inf, 0.0, -0.0, 20, -20, 6e4, -6e4))
    arguments = {"input": x, "out": poisoned(shape, dtype)}
    # What cancels is held in at least fp32, however narrow the dtype.
    scale = cancelling * min(1, 8 * torch.finfo(torch.float32).eps / torch.finfo(dtype).eps)
    return (
        arguments | dict(zip(["approximate"], options, strict=False)),
        lambda r: assert_close(r.out, formula(x.double()), scale=scale),
    )


def gated(draw, is_split=False):
    dtype, shape = draw.float_dtype(), draw.shape(1)
    gate, up = (draw.values(shape, dtype, (math.nan, math.inf, 0, 300, -20)) for _ in range(2))
    inputs = {"input": up, "gate": gate} if is_split else {"input": torch.cat([gate, up], -1)}
    expected = silu(gate.double()) * up.double()
    return inputs | {"out": poisoned(shape, dtype)}, lambda r: assert_close(r.out, expected)


def copy(draw, source="src", **options):
    dtype, shape = draw.one_of(*DTYPES), draw.shape(most_rank=5)
    x = draw.values(draw.broadcasting_to(shape), dtype, extremes(dtype))
    arguments = {source: x, **options, "out": poisoned(shape, dtype)}
    return arguments, lambda r: assert_same_bits(r.out, x.expand(shape))


def cast(draw):
    source, dtype, shape = draw.one_of(*DTYPES), draw.one_of(*DTYPES), draw.shape()
    if source.is_floating_point and dtype.is_floating_point:
        x = draw.values(shape, source, extremes(source))
    else:  # Every integer type holds these.
        x = (100 * torch.rand(shape)).to(source)
    arguments = {"input": x, "out": poisoned(shape, dtype)}
    return arguments, lambda r: assert_same_numbers(r.out, x.to(dtype))


def fill(draw, zeros=False):
    dtype, shape = draw.one_of(*DTYPES), draw.shape()
    value = 0 if zeros else draw.one_of(1, True, 1.0, torch.tensor([1.0]), torch.tensor(96))
    arguments = {"input": poisoned(shape, dtype), "out": poisoned(shape, dtype)}
    expected = torch.as_tensor(value).reshape(()).to(dtype).expand(shape)
    return arguments | ({} if zeros else {"value": value}), lambda r: assert_same_bits(
        r.out, expected
    )


def cat(draw):
    dtype, shape = draw.one_of(*DTYPES), list(draw.shape(1, elements=256))
    dim, tensors = draw.dim(len(shape)), []
    for _ in range(draw.one_of(2, 1, 3, 7)):
        shape[dim] = draw.size(33)
        tensors.append(draw.values(shape, dtype))
    expected = torch.cat(tensors, dim)
    arguments = {"tensors": tensors, "dim": dim, "out": poisoned(expected.shape, dtype)}
    return arguments, lambda r: assert_same_bits(r.out, expected)


def embedding(draw):
    dtype = draw.one_of(*FLOATS)
    weight = draw.values((draw.size(33, 1), draw.size()), dtype, extremes(dtype))
    indices = draw.indices(draw.shape(elements=33), len(weight))
    expected = weight[indices.long()]
    arguments = {"weight": weight, draw.one_of("indices", "input"): indices}
    arguments["out"] = poisoned(expected.shape, dtype)
    return arguments, lambda r: assert_same_bits(r.out, expected)


CALLS = {
    "add": partial(arithmetic, adds=True),
    "mul": partial(arithmetic, adds=False),
    **{name: partial(activation, name=name) for name, *_ in FUNCTIONS + FORWARDS},
    "silu_and_mul": gated,
    "silu_and_mul_infinilm": gated,
    "swiglu": partial(gated, is_split=True),
    "copy": partial(copy, non_blocking=False),
    "rearrange_infinilm": partial(copy, source="input"),
    "cast": cast,
    "fill": fill,
    "zeros_infinilm": partial(fill, zeros=True),
    "cat": cat,
    "embedding": embedding,
}
