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
)
from infini.ops._records.elementwise.activations import silu
from infini.ops._records.product.reference import assert_product, truncation_error

_SPECIAL = math.nan, 0, -0.0, 30
_COLUMNS = 48


def _weight(make: Make) -> torch.Tensor:
    return make.values(_COLUMNS, WIDTH, scale=1 / 16)


class Linear(Record):
    dtype_note = "the result may be fp32"

    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.rows(), "weight": _weight(make), "bias": make.values(_COLUMNS)}
        return inputs | {"out": make.out(TOKENS, _COLUMNS)}

    def random(self, draw: Draw) -> Arguments:
        dtype, rows = draw.float_dtype(), draw.shape(0, 3, 129)
        n, k = draw.size(256), draw.size(520)
        return {
            "input": draw.values((*rows, k), dtype, _SPECIAL),
            "weight": draw.values((n, k), dtype),
            "bias": draw.maybe(draw.values([n], dtype)),
            "out": poisoned((*rows, n), draw.one_of(dtype, dtype, torch.float32)),
        }

    def verify(self, a: Values, r: Values) -> None:
        # An fp32 result of 16-bit factors shows what rounding to their dtype would hide.
        error = truncation_error(a.input.shape[-1]) if a.out.dtype != a.input.dtype else 0
        assert_product(r.out, a.input, a.weight.T, a.bias, term_error=error)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.input.numel() * len(a.weight))


def eighths(values: torch.Tensor) -> torch.Tensor:
    """Sums of their products are exact in fp32, so the rounded product has one right value."""
    return ((2.5 * values.double()).round().clamp(-4, 4) / 8).to(values.dtype)


class LinearSiluAndMul(Linear):
    dtype_note = ""

    def sample(self, make: Make) -> Arguments:
        shapes = {"input": (TOKENS, WIDTH), "weight": (_COLUMNS, WIDTH), "bias": (_COLUMNS,)}
        inputs = {name: eighths(make.values(*shape)) for name, shape in shapes.items()}
        return inputs | {"out": make.out(TOKENS, _COLUMNS // 2)}

    def random(self, draw: Draw) -> Arguments:
        dtype, rows = draw.float_dtype(), draw.shape(0, 2, 129)
        n, k = draw.size(129), draw.size(256)
        return {
            "input": eighths(draw.values((*rows, k), dtype)),
            "weight": eighths(draw.values((2 * n, k), dtype)),
            "bias": draw.maybe(eighths(draw.values([2 * n], dtype))),
            "out": poisoned((*rows, n), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        product = a.input.double() @ a.weight.double().T + (0 if a.bias is None else a.bias)
        gate, up = product.to(a.out.dtype).double().tensor_split(2, -1)
        assert_close(r.out, silu(gate) * up)


class Matmul(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.values(3, 70, WIDTH), "other": _weight(make).T.contiguous()}
        return inputs | {"out": make.out(3, 70, _COLUMNS)}

    def random(self, draw: Draw) -> Arguments:
        dtype, batch, k = draw.float_dtype(), draw.shape(0, 2, 6), draw.size(256)
        left = draw.one_of((*draw.broadcasting_to(batch), draw.size(129), k), (k,))
        right = draw.one_of((*draw.broadcasting_to(batch), k, draw.size(129)), (k,))
        x, y = draw.values(left, dtype), draw.values(right, dtype, _SPECIAL)
        return {"input": x, "other": y, "out": poisoned((x.float() @ y.float()).shape, dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_product(r.out, a.input, a.other)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.out.numel() * a.input.shape[-1])


class Gemm(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"a": make.padded_rows(), "b": _weight(make), "c": make.values(TOKENS, _COLUMNS)}
        options = {"alpha": 0.5, "beta": -2.0, "trans_a": 0, "trans_b": 1}
        return inputs | options | {"y": make.out(TOKENS, _COLUMNS)}

    def random(self, draw: Draw) -> Arguments:
        dtype, batch = draw.float_dtype(), draw.shape(0, 1, 3)
        m, n, k = draw.size(129), draw.size(129), draw.size(256)
        trans_a, trans_b = draw.integer(0, 1), draw.integer(0, 1)
        return {
            "a": draw.values((*batch, k, m) if trans_a else (*batch, m, k), dtype, _SPECIAL),
            "b": draw.values((*batch, n, k) if trans_b else (*batch, k, n), dtype),
            "c": draw.maybe(draw.values(draw.broadcasting_to((*batch, m, n)), dtype, _SPECIAL)),
            "alpha": draw.one_of(1.0, -0.5),
            "beta": draw.one_of(1.0, 0.0, 3.0),
            "trans_a": trans_a,
            "trans_b": trans_b,
            "y": poisoned((*batch, m, n), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        left, right = a.a.mT if a.trans_a else a.a, a.b.mT if a.trans_b else a.b
        assert_product(r.y, left, right, a.c, a.alpha, a.beta)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.y.numel() * a.a.shape[-2 if a.trans_a else -1])
