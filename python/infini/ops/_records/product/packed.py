"""Packed weights. Their bytes are opaque, so each record makes them on the device under test."""

import torch

from infini import ops
from infini.ops._records import (
    TOKENS,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    assert_same_bits,
    poisoned,
)
from infini.ops._records.product.checkpoints import SOURCES, Int4Weight
from infini.ops._records.product.dense import eighths
from infini.ops._records.product.grouped import random_ends
from infini.ops._records.product.reference import gated, row_groups

_ROWS, _DEPTH = 48, 352  # The last group of 64 is short.

GATES = [
    ("silu", []),
    ("gelu", []),
    ("gelu_tanh", []),
    ("silu_clamp", [1.5]),
    ("silu_clamp", [2.0, 0.5, -1.0]),
    ("swigluoai", []),
    ("swigluoai", [1.0]),
]


def _sample_weight(scale_dtype: torch.dtype = torch.float16) -> Int4Weight:
    generator = torch.Generator().manual_seed(0)
    return Int4Weight.random((_ROWS, _DEPTH), 64, scale_dtype, True, generator)


def _random_weight(draw: Draw, rows: tuple[int, ...], has_zero_points: bool) -> Int4Weight:
    shape = (*rows, 32 * draw.size(17, least=1))
    scale_dtype = draw.dtype(PackWeight.dtypes)
    return Int4Weight.random(shape, draw.one_of(32, 0, 96, 128), scale_dtype, has_zero_points)


def _packing(weight: Int4Weight, source: str, device: str) -> Arguments:
    *rows, k = weight.codes.shape
    row_size = ops.packed_row_size(weight.format, rows[-1], k, device)
    return weight.stored_as(source) | {"packed": poisoned((*rows, row_size), torch.uint8)}


def _packed(weight: Int4Weight, maker: Make | Draw) -> Arguments:
    packed = maker.device.run("pack_weight", **_packing(weight, "plain", maker.device.name)).packed
    return {"packed": packed, "format": weight.format, "meaning": weight.values()}


class PackWeight(Record):
    dtypes = ("float16", "bfloat16")
    dtype_note = "those are the scales of 4-bit codes"
    dense = ("packed",)
    known_shapes = ("weight",)

    def sample(self, make: Make) -> Arguments:
        weight = _sample_weight(make.dtype)
        return _packing(weight, "gptq", make.device.name) | {"meaning": weight.values()}

    def random(self, draw: Draw) -> Arguments:
        source, n = draw.one_of(*SOURCES), draw.size(33, least=1)
        rows = (*draw.shape(0, 1, 3), n if source == "plain" else 8 * n)
        weight = _random_weight(draw, rows, source == "awq" or draw.flag())
        return _packing(weight, source, draw.device.name) | {"meaning": weight.values()}

    def verify(self, a: Values, r: Values) -> None:
        out = poisoned(a.meaning.shape, torch.float32)
        decoded = r.device.run("dequantize", packed=r.packed, format=a.format, out=out).out
        assert_same_bits(decoded, a.meaning.float())


class Dequantize(Record):
    dense = ("packed",)

    def sample(self, make: Make) -> Arguments:
        return _packed(_sample_weight(), make) | {"out": make.out(_ROWS, _DEPTH)}

    def random(self, draw: Draw) -> Arguments:
        rows = (*draw.shape(0, 1, 3), draw.size(129, least=1))
        weight = _random_weight(draw, rows, draw.flag())
        indices = None if rows[1:] else draw.maybe(draw.indices(draw.shape(0, 2, 40), rows[0]))
        shape = (*(rows if indices is None else indices.shape), weight.codes.shape[-1])
        out = poisoned(shape, draw.float_dtype())
        return _packed(weight, draw) | {"indices": indices, "out": out}

    def verify(self, a: Values, r: Values) -> None:
        rows = a.meaning if a.indices is None else a.meaning[a.indices.long()]
        assert_same_bits(r.out, rows.float().to(a.out.dtype))

    def functional_keywords(self, a: Values) -> Arguments:
        return {"k": a.out.shape[-1], "dtype": str(a.out.dtype).removeprefix("torch.")}


class QuantizedLinear(Record):
    """All sums are exact, so the rounded product has one right value."""

    dtype_note = "the weight is packed"
    dense = ("packed",)

    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.values(TOKENS, _DEPTH), "bias": make.values(_ROWS)}
        inputs = {name: eighths(values) for name, values in inputs.items()}
        weight = _packed(_sample_weight().with_exact_sums(), make)
        return inputs | weight | {"out": make.out(TOKENS, _ROWS)}

    def random(self, draw: Draw) -> Arguments:
        activation, parameters = draw.one_of(*GATES) if draw.flag() else ("", [])
        dtype, columns, experts = draw.float_dtype(), draw.size(129, least=1), draw.shape(0, 1, 5)
        n = 2 * columns if activation else columns
        weight = _random_weight(draw, (*experts, n), draw.flag()).with_exact_sums()
        rows = (draw.size(129),) if experts else draw.shape(0, 2, 129)
        return _packed(weight, draw) | {
            "input": eighths(draw.values((*rows, weight.codes.shape[-1]), dtype)),
            "bias": draw.maybe(eighths(draw.values((*experts, n), dtype))),
            "offs": random_ends(draw, experts[0], rows[0]) if experts else None,
            "activation": activation,
            "activation_params": parameters,
            "out": poisoned((*rows, columns), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            rounded = (input.double() @ weight.T + bias).to(a.out.dtype)
            return gated(rounded, a.activation, a.activation_params) if a.activation else rounded

        bias = torch.zeros(a.meaning.shape[:-1]) if a.bias is None else a.bias
        if a.offs is None:
            expected = linear(a.input, a.meaning, bias)
        else:
            expected = torch.zeros(a.out.shape, dtype=torch.float64)
            for expert, rows in row_groups(a.offs):
                expected[rows] = linear(a.input[rows], a.meaning[expert], bias[expert])
        # A gate's tail near zero is accurate relative to its argument.
        assert_close(r.out, expected, scale=1 if a.activation else 0)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.input.numel() * a.packed.shape[-2])
