import math

import torch

from infini.ops._records import (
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
from infini.ops._records.elementwise.activations import silu


def _halves(draw: Draw) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A gate, what it multiplies, and the output."""
    dtype, shape = draw.float_dtype(), draw.shape(1)
    gate, up = (draw.values(shape, dtype, (math.nan, math.inf, 0, 300, -20)) for _ in range(2))
    return gate, up, poisoned(shape, dtype)


class SiluAndMul(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "out": make.out(TOKENS, WIDTH // 2)}

    def random(self, draw: Draw) -> Arguments:
        gate, up, out = _halves(draw)
        return {"input": torch.cat([gate, up], -1), "out": out}

    def verify(self, a: Values, r: Values) -> None:
        gate, up = a.input.double().tensor_split(2, -1)
        assert_close(r.out, silu(gate) * up)


class SiluAndMulInfinilm(SiluAndMul):
    pass


class Swiglu(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "gate": make.padded_rows(), "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        return dict(zip(("gate", "input", "out"), _halves(draw), strict=True))

    def verify(self, a: Values, r: Values) -> None:
        assert_close(r.out, silu(a.gate.double()) * a.input.double())
