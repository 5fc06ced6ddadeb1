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
    require,
    size_bytes,
)
from infini.ops._records.elementwise.quantized import _Quantizing, dynamic_scales, quantized


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, weight_bias: float = 0
) -> torch.Tensor:
    x = x.cpu().double()
    scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return scaled if weight is None else scaled * (weight.cpu().float() + weight_bias).double()


def random_rows(draw: Draw, *names: str) -> Arguments:
    """Tensors of one shape under these names, and a `weight` for them."""
    dtype, shape = draw.float_dtype(), draw.shape(1)
    rows = {name: draw.values(shape, dtype, (math.nan, math.inf, 0, 3e4)) for name in names}
    weight_dtype = draw.float_dtype(torch.float64) if draw.flag() else dtype
    return rows | {"weight": draw.values(shape[-1:], weight_dtype)}


def _with_random_factor(draw: Draw, inputs: Arguments) -> Arguments:
    return inputs | {"weight": draw.maybe(inputs["weight"]), "weight_bias": draw.one_of(0.0, 1.0)}


def _output_like(x: torch.Tensor) -> torch.Tensor:
    return poisoned(x.shape, x.dtype)


class RmsNorm(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.padded_rows(), "weight": make.values(WIDTH)}
        return inputs | {"eps": 1e-5, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        inputs = _with_random_factor(draw, random_rows(draw, "input"))
        return inputs | {"eps": draw.one_of(1e-6, 0.5), "out": _output_like(inputs["input"])}

    def verify(self, a: Values, r: Values) -> None:
        expected = rms_norm(a.input, a.weight, a.eps, a.weight_bias)
        assert_close(r.out, expected, terms=a.input.shape[-1])


class FusedAddRmsNorm(Record):
    def sample(self, make: Make) -> Arguments:
        rows = {"input": make.rows(), "residual": make.padded_rows()}
        return rows | {"weight": make.values(WIDTH), "epsilon": 1e-5}

    def random(self, draw: Draw) -> Arguments:
        inputs = _with_random_factor(draw, random_rows(draw, "input", "residual"))
        return inputs | {"epsilon": draw.one_of(1e-6, 0.5)}

    def verify(self, a: Values, r: Values) -> None:
        total = a.input + a.residual
        assert_close(r.residual, total)
        expected = rms_norm(total, a.weight, a.epsilon, a.weight_bias)
        assert_close(r.input, expected, terms=total.shape[-1])

    def cost(self, a: Values) -> Cost:
        return Cost(2 * size_bytes(a.input, a.residual) + size_bytes(a.weight))


def assert_gated_norm(
    out: torch.Tensor,
    input: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    activation: str,
) -> None:
    g = gate.cpu().double()
    factor = g * g.sigmoid() if activation == "silu" else g.sigmoid()
    assert_close(out, rms_norm(input, weight, eps) * factor, terms=input.shape[-1])


class RmsNormGated(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.rows(), "gate": make.padded_rows(), "weight": make.values(WIDTH)}
        return inputs | {"eps": 1e-5, "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        inputs = random_rows(draw, "input", "gate")
        return inputs | {
            "weight": draw.maybe(inputs["weight"]),
            "eps": draw.one_of(1e-6, 0.5),
            "activation": draw.one_of("silu", "sigmoid"),
            "out": _output_like(inputs["input"]),
        }

    def verify(self, a: Values, r: Values) -> None:
        assert_gated_norm(r.out, a.input, a.gate, a.weight, a.eps, a.activation)


def _require_between(name: str, actual: torch.Tensor, *ends: torch.Tensor) -> None:
    value, first, second = (x.double() for x in (actual, *ends))
    is_between = (value - first) * (value - second) <= 0
    require((is_between | (value.isnan() & first.isnan())).all(), f"{name} misses its reference")


class RmsNormQuant(_Quantizing):
    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.rows(), "residual": make.rows(), "weight": make.values(WIDTH)}
        return inputs | {"eps": 1e-5} | self.sample_outputs(make, WIDTH)

    def random(self, draw: Draw) -> Arguments:
        inputs = _with_random_factor(draw, random_rows(draw, "input", "residual"))
        options = {"residual": draw.maybe(inputs["residual"]), "eps": draw.one_of(1e-6, 0.5)}
        return inputs | options | self.random_outputs(draw, inputs["input"].shape, "token", "group")

    def verify(self, a: Values, r: Values) -> None:
        total = a.input
        if a.residual is not None:
            total = a.input + a.residual
            assert_close(r.residual, total)
        # Every step after the norm is monotonic, so the ends of its fp32 error bound the result.
        exact = rms_norm(total, a.weight, a.eps, a.weight_bias)
        error = 2**-20 + 2**-24 * math.sqrt(total.shape[-1])
        ends = [(exact * factor).to(total.dtype) for factor in (1 - error, 1 + error)]
        scales = r.scale_out if a.scale is None else a.scale
        if a.scale is None:
            rule = scales.shape, r.out.dtype, a.scale_ub, a.use_ue8m0
            _require_between("scale_out", scales, *(dynamic_scales(x, *rule) for x in ends))
        _require_between("out", r.out, *(quantized(x, scales, r.out.dtype) for x in ends))

    def cost(self, a: Values) -> Cost:
        return Cost(super().cost(a).bytes_moved + size_bytes(a.residual))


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
