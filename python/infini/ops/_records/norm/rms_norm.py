import math

import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
    size_bytes,
)


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    x = x.cpu().double()
    scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return scaled if weight is None else scaled * weight.cpu().double()


def random_rows(draw: Draw, *names: str) -> Arguments:
    """Tensors of one shape under these names, and a `weight` for them."""
    dtype, shape = draw.float_dtype(), draw.shape(1)
    rows = {name: draw.values(shape, dtype, (math.nan, math.inf, 0, 3e4)) for name in names}
    return rows | {"weight": draw.values(shape[-1:], dtype)}


def _output_like(x: torch.Tensor) -> torch.Tensor:
    return poisoned(x.shape, x.dtype)


class RmsNorm(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.padded_rows(), "weight": make.values(WIDTH)}
        return inputs | {"eps": 1e-5, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        inputs = random_rows(draw, "input")
        return inputs | {"eps": draw.one_of(1e-6, 0.5), "out": _output_like(inputs["input"])}

    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, rms_norm(a.input, a.weight, a.eps), terms=a.input.shape[-1])


class FusedAddRmsNorm(Record):
    def sample(self, make: Make) -> Arguments:
        rows = {"input": make.rows(), "residual": make.padded_rows()}
        return rows | {"weight": make.values(WIDTH), "epsilon": 1e-5}

    def random(self, draw: Draw) -> Arguments:
        inputs = random_rows(draw, "input", "residual")
        return inputs | {"weight": draw.maybe(inputs["weight"]), "epsilon": draw.one_of(1e-6, 0.5)}

    def verify(self, a: Values, r: Values) -> None:
        total = a.input + a.residual
        assert_close(r.residual, total)
        assert_close(r.input, rms_norm(total, a.weight, a.epsilon), terms=total.shape[-1])

    def cost(self, a: Values) -> Cost:
        return Cost(2 * size_bytes(a.input, a.residual) + size_bytes(a.weight))


class AddRmsNorm(Record):
    def sample(self, make: Make) -> Arguments:
        rows = {"input": make.rows(), "residual": make.padded_rows()}
        outputs = {name: make.out(TOKENS, WIDTH) for name in ("out", "residual_out")}
        return rows | outputs | {"weight": make.values(WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        inputs = random_rows(draw, "input", "residual")
        outputs = {name: _output_like(inputs["input"]) for name in ("out", "residual_out")}
        return inputs | outputs | {"eps": draw.one_of(1e-6, 0.5)}

    def verify(self, a: Values, r: Values) -> None:
        total = a.input + a.residual
        assert_close(r.residual_out, total)
        assert_close(r.out, rms_norm(total, a.weight, a.eps), terms=total.shape[-1])
