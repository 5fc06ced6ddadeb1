"""Products with a weight. No other block knows a matrix's format, or which operator reads it."""

from collections.abc import Mapping

from infini import ops
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share


class Linear:
    """The checkpoint's projections named in `outputs`, joined so that they are one product.

    A rank that holds a part of `inputs` gets partial sums, which the caller adds over the ranks.
    """

    def __init__(
        self, scope: Scope, inputs: Share, outputs: Mapping[str, Share], *, bias: bool = False
    ) -> None:
        scope.config.require(quantization_config=None, quantization=None)
        self.weight = scope.weights.declare(
            [scope.piece(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        )
        self._bias = None
        if bias:
            pieces = [scope.piece(f"{name}.bias", rows) for name, rows in outputs.items()]
            if 0 in inputs.held:  # Only one of the partial sums may have the bias.
                self._bias = scope.weights.declare(pieces)
            else:
                scope.weights.leave_to_another_rank(pieces)

    def forward(self, input: Array, out: Array) -> None:
        ops.linear(input, self.weight.array, self._bias_array, out)

    def forward_gated(self, input: Array, out: Array) -> None:
        """`silu(first half) * second half` of the outputs."""
        ops.linear_silu_and_mul(input, self.weight.array, self._bias_array, out)

    @property
    def _bias_array(self) -> Array | None:
        return None if self._bias is None else self._bias.array
