import math
from collections.abc import Sequence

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
from infini.ops._records.product.packed import GATES
from infini.ops._records.product.reference import gated


def _halves(draw: Draw) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A gate, what it multiplies, and the output."""
    dtype, shape = draw.float_dtype(), draw.shape(1)
    gate, up = (draw.values(shape, dtype, (math.nan, math.inf, 0, 300, -20)) for _ in range(2))
    return gate, up, poisoned(shape, dtype)


def assert_gated(
    out: torch.Tensor, input: torch.Tensor, activation: str, parameters: Sequence[float] = ()
) -> None:
    rows, out = input.cpu().double(), out.cpu()
    expected = gated(rows, activation, parameters)
    is_interleaved = activation == "swigluoai"
    gate, up = (rows[..., 0::2], rows[..., 1::2]) if is_interleaved else rows.tensor_split(2, -1)
    # An activation's tail near zero is accurate relative to its argument, in fp32.
    slack = 2**-22 * gate.abs() * (up.abs() + 1)
    assert_close(out, expected + (out.double() - expected).clamp(-slack, slack).nan_to_num(0, 0, 0))


def _random_rows(draw: Draw) -> Arguments:
    dtype, shape = draw.float_dtype(), draw.shape(1)
    input = draw.values((*shape[:-1], 2 * shape[-1]), dtype, (math.nan, 0, 300, -20))
    return {"input": input, "out": poisoned(shape, dtype)}


class ActAndMul(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "activation": "silu", "out": make.out(TOKENS, WIDTH // 2)}

    def random(self, draw: Draw) -> Arguments:
        activation, parameters = draw.one_of(*GATES)
        return _random_rows(draw) | {"activation": activation, "activation_params": parameters}

    def verify(self, a: Values, r: Values) -> None:
        assert_gated(r.out, a.input, a.activation, a.activation_params)


class GeluAndMul(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "approximate": "tanh", "out": make.out(TOKENS, WIDTH // 2)}

    def random(self, draw: Draw) -> Arguments:
        return _random_rows(draw) | {"approximate": draw.one_of("none", "tanh")}

    def verify(self, a: Values, r: Values) -> None:
        assert_gated(r.out, a.input, "gelu_tanh" if a.approximate == "tanh" else "gelu")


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
