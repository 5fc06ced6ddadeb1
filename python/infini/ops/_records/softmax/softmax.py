import math

import torch

from infini.ops._records import (
    FLOATS,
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

# What masks leave in scores and logits.
MASKS = -math.inf, -math.inf, -6e4, -0.0, 9


def assert_softmax(
    out: torch.Tensor, scores: torch.Tensor, dim: int = -1, hidden: torch.Tensor | None = None
) -> None:
    """`scores` are float64, and `hidden` marks those that a mask leaves out."""
    masked = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
    expected = masked.softmax(dim)
    expected /= expected.sum(dim, keepdim=True)  # On wide rows, torch's softmax sums too roughly.
    if hidden is not None:
        expected = expected.masked_fill(hidden, 0)
    # An exponent x is rounded three times, which moves its exponential as 3x roundings would.
    exponents = expected[expected > 1e-37].log()
    spread = -exponents.min().item() if exponents.numel() else 0
    width = scores.shape[dim] if scores.ndim else 1
    # Exponentials below the smallest normal fp32 may be flushed to 0.
    flushed = 1e-31 if out.dtype != torch.float64 else 0
    assert_close(out, expected, scale=flushed, terms=width + (3 * spread) ** 2)


def causal_mask(queries: int, keys: int) -> torch.Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


class Softmax(Record):
    dtypes = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "dim": 0, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        x = draw.values(draw.shape(most_rank=4), draw.dtype(self.dtypes), MASKS)
        dtype = draw.maybe(draw.float_dtype())
        out = poisoned(x.shape, dtype or x.dtype)
        return {"input": x, "dim": draw.dim(x.ndim), "dtype": dtype, "out": out}

    def verify(self, a: Values, r: Values) -> None:
        assert_softmax(r.out, a.input.to(a.out.dtype).double(), a.dim)


class ScaledSoftmaxInfinilm(Record):
    dtypes = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        return {"input": make.padded_rows(), "scale": 0.7, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        x = draw.values(draw.shape(1), draw.dtype(self.dtypes), (*MASKS, math.nan))
        scale = draw.one_of(1.0, 0.125, -2.0, 0.0)
        return {"input": x, "scale": scale, "out": poisoned(x.shape, x.dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_softmax(r.out, a.input.double() * a.scale)


class CausalSoftmaxInfinilm(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        keys = draw.size(256)
        shape = (*draw.shape(0, 2, 6), draw.size(min(keys, 33)), keys)
        x = draw.values(shape, draw.float_dtype(), (*MASKS, math.nan))
        return {"input": x, "out": poisoned(shape, x.dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_softmax(r.out, a.input.double(), hidden=causal_mask(*a.input.shape[-2:]))


class SoftmaxInfinilm(Softmax):
    pass


class ScaledSoftmax(ScaledSoftmaxInfinilm):
    pass


class CausalSoftmax(CausalSoftmaxInfinilm):
    pass
