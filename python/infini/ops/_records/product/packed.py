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
    TorchDevice,
    Values,
    assert_close,
    extremes,
    poisoned,
)
from infini.ops._records.product.checkpoints import (
    FORMATS,
    Scales,
    Weight,
    k_multiple,
    random_weight,
    sources_of,
)
from infini.ops._records.product.dense import eighths
from infini.ops._records.product.grouped import random_ends
from infini.ops._records.product.quantizers import QUANTIZED_FORMATS, quantized
from infini.ops._records.product.reference import assert_same_weights, gated, row_groups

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


def _sample_weight(scale_dtype: torch.dtype = torch.float16, source: str = "plain") -> Weight:
    format = f"int4_g64_{'f16' if scale_dtype == torch.float16 else 'bf16'}_zp"
    return random_weight(format, (_ROWS, _DEPTH), source, "exact", seed=0)


def _random_depth(draw: Draw, format: str) -> int:
    multiple = k_multiple(format)
    return multiple * draw.size(544 // multiple, least=1)


def _random_weight(draw: Draw, rows: tuple[int, ...], scales: Scales) -> Weight:
    format = draw.one_of(*FORMATS)
    return random_weight(format, (*rows, _random_depth(draw, format)), scales=scales)


def _room_for(weight: torch.Tensor, format: str, device: str) -> torch.Tensor:
    *rows, k = weight.shape
    return poisoned((*rows, ops.packed_row_size(format, rows[-1], k, device)), torch.uint8)


def _packing(weight: Weight, device: str) -> Arguments:
    return weight.stored | {"packed": _room_for(weight.values, weight.format, device)}


def packed_on(device: TorchDevice, weight: Weight) -> torch.Tensor:
    packed: torch.Tensor = device.run("pack_weight", **_packing(weight, device.name)).packed
    return packed


def _packed(weight: Weight, maker: Make | Draw) -> Arguments:
    packed = packed_on(maker.device, weight)
    return {"packed": packed, "format": weight.format, "meaning": weight.values}


def _assert_holds(r: Values, expected: torch.Tensor) -> None:
    out = poisoned(expected.shape, torch.float32)
    decoded = r.device.run("dequantize", packed=r.packed, format=r.format, out=out).out
    assert_same_weights(decoded, expected)


class PackWeight(Record):
    dtypes = ("float16", "bfloat16")
    dtype_note = "those are the scales of the `int` formats"
    dense = ("packed",)
    known_shapes = ("weight",)

    def sample(self, make: Make) -> Arguments:
        weight = _sample_weight(make.dtype, "gptq")
        weight.stored["scales"] = weight.stored["scales"].to(make.dtype)
        return _packing(weight, make.device.name) | {"meaning": weight.values}

    def random(self, draw: Draw) -> Arguments:
        format, n = draw.one_of(*FORMATS), draw.size(33, least=1)
        source = draw.one_of(*sources_of(format))
        rows = (*draw.shape(0, 1, 3), n if source in ("plain", "gguf") else 8 * n)
        weight = random_weight(format, (*rows, _random_depth(draw, format)), source, "any")
        return _packing(weight, draw.device.name) | {"meaning": weight.values}

    def verify(self, a: Values, r: Values) -> None:
        _assert_holds(r, a.meaning)


class QuantizeWeight(Record):
    dense = ("packed",)
    known_shapes = ("weight",)

    def sample(self, make: Make) -> Arguments:
        return self._call(make.values(_ROWS, _DEPTH), "int4_g64_f16_zp", make.device.name)

    def random(self, draw: Draw) -> Arguments:
        format, dtype = draw.one_of(*QUANTIZED_FORMATS), draw.float_dtype()
        shape = (*draw.shape(0, 1, 3), draw.size(33, least=1), _random_depth(draw, format))
        return self._call(draw.values(shape, dtype, extremes(dtype)), format, draw.device.name)

    def verify(self, a: Values, r: Values) -> None:
        _assert_holds(r, quantized(a.weight, a.format))

    @staticmethod
    def _call(weight: torch.Tensor, format: str, device: str) -> Arguments:
        return {"weight": weight, "format": format, "packed": _room_for(weight, format, device)}


class Dequantize(Record):
    dense = ("packed",)

    def sample(self, make: Make) -> Arguments:
        return _packed(_sample_weight(), make) | {"out": make.out(_ROWS, _DEPTH)}

    def random(self, draw: Draw) -> Arguments:
        rows = (*draw.shape(0, 1, 3), draw.size(129, least=1))
        weight = _random_weight(draw, rows, "any")
        indices = None if rows[1:] else draw.maybe(draw.indices(draw.shape(0, 2, 40), rows[0]))
        shape = (*(rows if indices is None else indices.shape), weight.values.shape[-1])
        out = poisoned(shape, draw.float_dtype())
        return _packed(weight, draw) | {"indices": indices, "out": out}

    def verify(self, a: Values, r: Values) -> None:
        rows = a.meaning if a.indices is None else a.meaning[a.indices.long()]
        assert_same_weights(r.out, rows)

    def functional_keywords(self, a: Values) -> Arguments:
        return {"k": a.out.shape[-1], "dtype": str(a.out.dtype).removeprefix("torch.")}


class QuantizedLinear(Record):
    """All sums are exact, so the rounded product has one right value."""

    dtype_note = "the weight is packed"
    dense = ("packed",)

    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.values(TOKENS, _DEPTH), "bias": make.values(_ROWS)}
        inputs = {name: eighths(values) for name, values in inputs.items()}
        weight = _packed(_sample_weight(), make)
        return inputs | weight | {"out": make.out(TOKENS, _ROWS)}

    def random(self, draw: Draw) -> Arguments:
        activation, parameters = draw.one_of(*GATES) if draw.flag() else ("", [])
        dtype, columns, experts = draw.float_dtype(), draw.size(129, least=1), draw.shape(0, 1, 5)
        n = 2 * columns if activation else columns
        weight = _random_weight(draw, (*experts, n), "exact")
        rows = (draw.size(129),) if experts else draw.shape(0, 2, 129)
        return _packed(weight, draw) | {
            "input": eighths(draw.values((*rows, weight.values.shape[-1]), dtype)),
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
