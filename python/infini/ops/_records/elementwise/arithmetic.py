import math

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


class _Arithmetic(Record):
    dtypes = (*FLOATS, "float64", *INTEGERS)

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.dtype(self.dtypes), draw.shape()
        special = math.nan, math.inf, -math.inf, -0.0, 300
        x, y = (draw.values(draw.broadcasting_to(shape), dtype, special) for _ in range(2))
        if draw.flag():
            x = x.expand(shape)
        out = poisoned(torch.broadcast_tensors(x, y)[0].shape, dtype)
        return {"input": x, "other": y, "out": out}


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x.long()


class Add(_Arithmetic):
    def sample(self, make: Make) -> Arguments:
        alpha = -0.5 if make.dtype.is_floating_point else 3
        inputs = {"input": make.rows(), "other": make.padded_rows()}
        return inputs | {"alpha": alpha, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        arguments = super().random(draw)
        odd = -0.5 if arguments["out"].is_floating_point() else 3
        return arguments | {"alpha": draw.one_of(1, 2, 0, odd)}

    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, _widened(a.input) + a.alpha * _widened(a.other))


class Mul(_Arithmetic):
    def sample(self, make: Make) -> Arguments:
        out = make.out(TOKENS, WIDTH)
        return {"input": make.padded_rows(), "other": make.values(WIDTH), "out": out}

    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, _widened(a.input) * _widened(a.other))
