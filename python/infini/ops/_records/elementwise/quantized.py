"""Quantized activations, and what the records of every quantized output share."""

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
    assert_same_bits,
    extremes,
    poisoned,
)
from infini.ops._records.compare import assert_same_numbers
from infini.ops._records.elementwise.gated import ActAndMul
from infini.ops._records.product.reference import SCALE_BLOCK


def scale_shape(shape: Sequence[int], granularity: str) -> tuple[int, ...]:
    groups = -(-shape[-1] // SCALE_BLOCK) if granularity == "group" else 1
    return (1,) if granularity == "tensor" else (*shape[:-1], groups)


def dynamic_scales(
    x: torch.Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    scale_ub: torch.Tensor | None = None,
    use_ue8m0: bool = False,
) -> torch.Tensor:
    """The fp32 scales of that `shape`, for quantizing `x` to `dtype`."""
    count = math.prod(shape)
    magnitudes = x.cpu().double().nan_to_num(0, 0, 0).abs()
    if count > 1 and shape[-1] > 1:
        magnitudes = torch.nn.functional.pad(magnitudes, (0, -x.shape[-1] % SCALE_BLOCK))
    runs = magnitudes.reshape(count, magnitudes.numel() // max(count, 1))
    amax = torch.nn.functional.pad(runs, (0, 1)).amax(-1).float()
    if scale_ub is not None:
        amax = amax.minimum(scale_ub.cpu().reshape(()))
    scales = (amax.clamp(min=1e-10).double() / (127 if dtype == torch.int8 else 448)).float()
    if use_ue8m0:
        scales = scales.double().log2().ceil().exp2().float()
    return scales.reshape(tuple(shape))


def quantized(x: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each step is one fp32 operation, so there is one right answer."""
    inverses = (1 / scales.cpu().double()).float()
    if inverses.numel() == 1:
        inverses = inverses.reshape(())
    elif inverses.shape[-1] > 1:
        inverses = inverses.repeat_interleave(SCALE_BLOCK, -1)[..., : x.shape[-1]]
    values = x.cpu().float() * inverses
    if dtype == torch.int8:
        return values.nan_to_num(0).clamp(-128, 127).round().to(dtype)
    return values.clamp(-448, 448).to(dtype)


def assert_quantized(x: torch.Tensor, a: Values, r: Values) -> None:
    """`r.out` and `r.scale_out` are what `scaled_quant` makes of `x` with the options in `a`."""
    scales = a.scale
    if scales is None:
        scales = dynamic_scales(x, r.scale_out.shape, r.out.dtype, a.scale_ub, a.use_ue8m0)
        assert_same_bits(r.scale_out, scales)
    assert_same_numbers(r.out, quantized(x, scales, r.out.dtype))


class _Quantizing(Record):
    dtype_note = "to fp8 or int8"

    def sample_outputs(self, make: Make, width: int) -> Arguments:
        scale_out = make.out(*scale_shape((TOKENS, width), "group"), dtype=torch.float32)
        return {"out": make.out(TOKENS, width, dtype=torch.int8), "scale_out": scale_out}

    def random_outputs(self, draw: Draw, shape: Sequence[int], *dynamic: str) -> Arguments:
        """`out` and every option of its scales. `dynamic` are the granularities they may have."""
        outputs = {"out": poisoned(shape, draw.dtype(("float8_e4m3fn", "int8")))}
        if draw.flag():
            scales = scale_shape(shape, draw.one_of("tensor", "token", "group"))
            return outputs | {"scale": torch.rand(scales) / 50 + 1e-3}
        return outputs | {
            "scale_ub": draw.maybe(torch.tensor([draw.one_of(0.0, 1.5, 100.0)])),
            "use_ue8m0": draw.flag(),
            "scale_out": poisoned(scale_shape(shape, draw.one_of(*dynamic)), torch.float32),
        }

    def functional_keywords(self, a: Values) -> Arguments:
        return {"dtype": a.out.dtype, "granularity": "group"}


class ScaledQuant(_Quantizing):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows()} | self.sample_outputs(make, WIDTH)

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.float_dtype(), draw.shape(1)
        outputs = self.random_outputs(draw, shape, "tensor", "token", "group")
        return {"input": draw.values(shape, dtype, extremes(dtype))} | outputs

    def verify(self, a: Values, r: Values) -> None:
        assert_quantized(a.input, a, r)


class ActAndMulQuant(_Quantizing):
    _first_half = ActAndMul("act_and_mul", "elementwise")

    def sample(self, make: Make) -> Arguments:
        return self._first_half.sample(make) | self.sample_outputs(make, WIDTH // 2)

    def random(self, draw: Draw) -> Arguments:
        gated = self._first_half.random(draw)
        return gated | self.random_outputs(draw, gated["out"].shape, "token", "group")

    def verify(self, a: Values, r: Values) -> None:
        gate = {"activation": a.activation, "activation_params": a.activation_params}
        out = poisoned(a.out.shape, a.input.dtype)
        gated = r.device.run("act_and_mul", input=a.input, **gate, out=out)
        self._first_half.verify(a, gated)
        assert_quantized(gated.out, a, r)
