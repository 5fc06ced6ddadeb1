"""Convolutions, against PyTorch's in float64."""

import math
import warnings
from typing import ClassVar

import torch

from infini.ops._records import Arguments, Cost, Draw, Make, Record, Values, poisoned
from infini.ops._records.product.reference import assert_sums


def convolved(
    a: Values, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """In float64, with the options of `a`."""
    input, weight, bias = input.double(), weight.double(), None if bias is None else bias.double()
    if getattr(a, "transposed", False):
        options = a.stride, a.padding, a.dilation, True, a.output_padding, a.groups
        return torch.convolution(input, weight, bias, *options)
    function = getattr(torch, f"conv{weight.ndim - 2}d")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")  # That it copies the input.
        result: torch.Tensor = function(
            input, weight, bias, a.stride, a.padding, a.dilation, a.groups
        )
    return result


def assert_convolution(out: torch.Tensor, a: Values, term_error: float = 0.0) -> None:
    """`out` is the convolution that `a` describes, summed in fp32 and rounded once."""
    expected = convolved(a, a.input, a.weight, a.bias)
    bias = None if a.bias is None else a.bias.double().square()
    partial_sums = convolved(a, a.input.double().square(), a.weight.double().square(), bias).sqrt()
    terms = a.weight.numel() // max(out.shape[1 - a.weight.ndim], 1)
    assert_sums(out.to(expected.device), expected, partial_sums, terms, term_error)


def _random_options(draw: Draw, axes: int) -> Arguments:
    ranges = {"stride": (1, 1, 2, 3), "padding": (0, 0, 1, 3), "dilation": (1, 1, 2)}
    options = {name: [draw.one_of(*some) for _ in range(axes)] for name, some in ranges.items()}
    return options | {"groups": draw.one_of(1, 1, 2, 5, 17)}


def _random_call(draw: Draw, options: Arguments, batch: list[int]) -> Arguments:
    """Adds tensors to `options`."""
    dtype, groups, axes = draw.float_dtype(), options["groups"], len(options["stride"])
    is_transposed = options.get("transposed", False)
    channels, filters = draw.one_of(1, 1, 3, 8), draw.one_of(1, 2, 5, 16)
    kernel, sizes = [draw.one_of(1, 2, 3, 4) for _ in range(axes)], []
    for axis, taps in enumerate(kernel):
        # Enough for one output, whatever the padding.
        least = 7 if is_transposed else options["dilation"][axis] * (taps - 1) + 1
        sizes.append(least + draw.size((33, 9, 2)[axes - 1]))
    outer = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    input = draw.values((*batch, groups * channels, *sizes), dtype)
    weight = draw.values((*outer, *kernel), dtype)
    return options | {
        "input": input,
        "weight": weight,
        "bias": draw.maybe(draw.values((groups * filters,), dtype)),
        "out": poisoned(convolved(Values(**options), input, weight).shape, dtype),
    }


class _Convolution(Record):
    dtype_note = "others through the PyTorch backend"
    axes: ClassVar[int] = 2

    def sample(self, make: Make) -> Arguments:
        axes = self.axes
        return {
            "input": make.values(2, 6, *[7] * axes),
            "weight": make.values(12, 3, *[3] * axes, scale=1 / 4),
            "bias": make.values(12),
            "stride": [2] * axes,
            "padding": [1] * axes,
            "dilation": [1] * axes,
            "groups": 2,
            "out": make.out(2, 12, *[4] * axes),
        }

    def random(self, draw: Draw) -> Arguments:
        options = _random_options(draw, self.axes)
        if draw.integer(0, 3) == 3:
            options |= {"stride": [1] * self.axes, "padding": draw.one_of("same", "valid")}
        return _random_call(draw, options, [draw.size(3)] * draw.one_of(1, 1, 0))

    def verify(self, a: Values, r: Values) -> None:
        assert_convolution(r.out, a)

    def cost(self, a: Values) -> Cost:
        # Each element of this tensor meets one row of the weight.
        dense = a.input if getattr(a, "transposed", False) else a.out
        return super().cost(a)._replace(flops=2 * dense.numel() * math.prod(a.weight.shape[1:]))


class Conv1d(_Convolution):
    axes = 1


class Conv2d(_Convolution):
    axes = 2


class Conv3d(_Convolution):
    axes = 3


class ConvInfinilm(_Convolution):
    def random(self, draw: Draw) -> Arguments:
        return _random_call(draw, _random_options(draw, draw.integer(1, 3)), [draw.size(3)])


class Convolution(_Convolution):
    def sample(self, make: Make) -> Arguments:
        return super().sample(make) | {
            "weight": make.values(6, 6, 3, 3, scale=1 / 4),
            "transposed": True,
            "output_padding": [1, 0],
            "out": make.out(2, 12, 14, 13),
        }

    def random(self, draw: Draw) -> Arguments:
        options = _random_options(draw, draw.integer(1, 3))
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [draw.integer(0, limit - 1) for limit in limits]
        return _random_call(draw, options | {"transposed": draw.flag()}, [draw.size(2)])
