"""Products with a weight. Their users know neither its format nor which operator reads it."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from infini import ops
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.step import Buffers
from infini.ops.runner.blocks.weights import QuantizedWeight, Weight
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.quantization import Matrix, Region, Role


class _Product(NamedTuple):
    matrix: Matrix
    bias: Array | None
    outputs: slice

    def run(self, input: Array, out: Array, *, gated: bool = False) -> None:
        (weight, format, quantize_input), bias, _ = self
        if format is not None:
            activation = "silu" if gated else ""
            ops.quantized_linear(input, weight, bias, None, format, quantize_input, activation, out)
        elif gated:
            ops.linear_silu_and_mul(input, weight, bias, out)
        else:
            ops.linear(input, weight, bias, out)


class Linear:
    """The checkpoint's projections named in `outputs`, joined so that they are one product, or
    one for each run of the same format.

    A rank that holds a part of `inputs` gets partial sums, which the caller adds over the ranks.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: Share,
        outputs: Mapping[str, Share],
        *,
        bias: bool = False,
        role: Role = "projection",
    ) -> None:
        self._weights: list[Weight | QuantizedWeight] = []
        for scheme, names in itertools.groupby(outputs, lambda name: scope.scheme(name, role)):
            if scheme is None:
                pieces = [scope.piece(f"{name}.weight", outputs[name], inputs) for name in names]
                self._weights.append(scope.weights.declare(pieces))
            else:
                regions = [Region(scope.prefix + name, outputs[name], inputs) for name in names]
                self._weights.append(scope.weights.declare_quantized(scheme, regions))
        self._bias = None
        if bias:
            pieces = [scope.piece(f"{name}.bias", rows) for name, rows in outputs.items()]
            if 0 in inputs.held:  # Only one of the partial sums may have the bias.
                self._bias = scope.weights.declare(pieces)
            else:
                scope.weights.leave_to_another_rank(pieces)

    @property
    def weight(self) -> Weight | QuantizedWeight:
        """The weight, if there is one projection."""
        (weight,) = self._weights
        return weight

    def forward(self, input: Array, out: Array) -> None:
        products = self._products
        for product in products:
            product.run(input, out if len(products) == 1 else out[:, product.outputs])

    def forward_gated(self, input: Array, out: Array, buffers: Buffers) -> None:
        """`silu(first half) * second half` of the outputs."""
        if len(self._products) == 1:
            self._products[0].run(input, out, gated=True)
        else:
            halves = buffers.shared(Buffers.new, 2 * out.shape[1])
            self.forward(input, halves)
            ops.silu_and_mul(halves, out)

    @cached_property
    def _products(self) -> list[_Product]:
        products, first = [], 0
        for weight in self._weights:
            for matrix in weight.matrices:
                outputs = slice(first, first + len(matrix.array))
                bias = None if self._bias is None else self._bias.array[outputs]
                products.append(_Product(matrix, bias, outputs))
                first = outputs.stop
        return products
