"""Valid calls with one argument made wrong, in ways that follow from its place in the schema."""

import math
import re

import pytest
import torch

from infini import ops
from infini.ops._records import ALL_DTYPES
from tests.properties.examples import draw_from, random_examples
from tests.properties.placement import PlacedCall, View, has_elements
from tests.support.records import each_record

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Casting complex")

INTEGERS = -1, 0, 1, 3, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**31), -(2**63)
REALS = math.nan, math.inf, -math.inf, 0.0, -1.0, 1e300, 1e-300


def never_valid(call, name):
    """Values that no operator takes for this parameter."""
    parameter, value = call.parameters[name], call.arguments[name]
    yield 1.5 if parameter.type == "str" else "text"
    if not isinstance(value, View):
        return
    if call.is_written(name) and has_elements(value):
        if math.prod(value.shape) > 1:
            yield View(value.read(), call.device, [0] * len(value.shape))
        for other in call.tensor_names(mutable=False):
            if has_elements(call.arguments[other]) and not call.may_alias(name, other):
                yield call.arguments[other]


def near_miss(draw, value):
    """Something like `value`, which may or may not be valid in its place."""
    if isinstance(value, list):
        return [near_miss(draw, item) if draw.flag() else item for item in value][
            draw.integer(0, 1) :
        ]
    if isinstance(value, tuple):
        return tuple(draw.one_of(*INTEGERS) for _ in range(draw.integer(0, 3)))
    if isinstance(value, torch.dtype):
        return draw.dtype(ALL_DTYPES)
    if value is None:
        return draw.one_of(1, torch.ones(1), torch.ones(2, 2, dtype=torch.int32))
    if not isinstance(value, torch.Tensor):
        return draw.one_of(*{float: REALS, str: ("", "AUTO", "fp8")}.get(type(value), INTEGERS))
    shape, dtype = list(value.shape), value.dtype
    change = draw.one_of("elements", "size", "size", "rank", "dtype", "none")
    if change == "none":
        return None
    if change == "elements" and dtype in (torch.int32, torch.int64):
        wild = torch.tensor(draw.one_of(*INTEGERS, 17, 300)).to(dtype)
        return value.where(torch.rand(shape) > draw.one_of(0.3, 1), wild)
    if change == "dtype":
        dtype = draw.dtype(ALL_DTYPES)
    elif change == "rank" or not shape:
        shape = draw.one_of([1, *shape], [*shape, 2], shape[1:], shape[:-1], [])
    else:
        dim = draw.dim(len(shape))
        shape[dim] = draw.one_of(shape[dim] + 1, max(shape[dim] - 1, 0), 0, 1, 2 * shape[dim])
    return torch.zeros(shape).to(dtype)


def names_a_parameter(error, call):
    words = set(re.findall(r"\w+", str(error)))
    return str(error).startswith(call.record.name) and words & set(call.parameters)


@each_record()
@random_examples
def test_an_invalid_call_is_refused_and_the_next_one_works(device, record, data):
    draw = draw_from(data, device)
    call = PlacedCall(draw, device, record)
    victim = draw.one_of(*call.arguments)
    for value in never_valid(call, victim):
        with pytest.raises(ops.ArgumentError) as refusal:
            call.run(**{victim: value})
        assert names_a_parameter(refusal.value, call)
    call.run()
    call.verify()


@each_record()
@random_examples
def test_a_near_miss_is_refused_or_stays_in_bounds(device, record, data):
    draw = draw_from(data, device)
    call = PlacedCall(draw, device, record)
    for victim, value in call.drawn.arguments.items():
        try:
            call.run(**{victim: call.place(near_miss(draw, value))})
        except (ops.ArgumentError, ops.UnsupportedError) as error:
            assert names_a_parameter(error, call)
