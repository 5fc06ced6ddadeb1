import math
from typing import ClassVar

import torch

from infini.ops._records import (
    FLOATS,
    INTEGERS,
    TOKENS,
    WIDTH,
    Arguments,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
)


def silu(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


def gelu(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def assert_gelu(out: torch.Tensor, expected: torch.Tensor) -> None:
    # 1 cancels against the erf or the tanh, in at least fp32 however narrow the dtype.
    scale = min(1, 8 * torch.finfo(torch.float32).eps / torch.finfo(out.dtype).eps)
    assert_close(out, expected, scale=scale)


class _Activation(Record):
    dtypes: ClassVar[tuple[str, ...]] = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        return {"input": make.padded_rows(), "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.float_dtype(torch.float64), draw.shape()
        x = draw.values(shape, dtype, (math.nan, math.inf, 0.0, -0.0, 20, -20, 6e4, -6e4))
        return {"input": x, "out": poisoned(shape, dtype)}


class Relu(_Activation):
    dtypes = (*FLOATS, "float64", *INTEGERS)

    def verify(self, a: Values, r: Values) -> None:
        x = a.input
        assert_close(r.out, x.relu() if x.dtype.is_signed else x)


class Silu(_Activation):
    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, silu(a.input.double()))


class Sigmoid(_Activation):
    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, a.input.double().sigmoid())


class Gelu(_Activation):
    def sample(self, make: Make) -> Arguments:
        return super().sample(make) | {"approximate": "tanh"}

    def random(self, draw: Draw) -> Arguments:
        return super().random(draw) | {"approximate": draw.one_of("none", "tanh")}

    def verify(self, a: Values, r: Values) -> None:
        assert_gelu(r.out, {"none": gelu, "tanh": gelu_tanh}[a.approximate](a.input.double()))


class ReluInfinilm(Relu):
    pass


class SigmoidInfinilm(Sigmoid):
    pass


class GeluInfinilm(Gelu):
    pass


class GelutanhInfinilm(_Activation):
    def verify(self, a: Values, r: Values) -> None:
        assert_gelu(r.out, gelu_tanh(a.input.double()))
