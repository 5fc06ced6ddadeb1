"""RMS normalization. Every rank holds the whole weight."""

from infini import ops
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share


class RmsNorm:
    """`norm_weight_bias` is a setting of our own. It is 1 where the stored weights lack their 1,
    which depends on the family and on the file's format."""

    def __init__(self, scope: Scope, width: int, *, eps: float | None = None) -> None:
        self.eps = eps or scope.config.number("rms_norm_eps", 1e-6)
        self.weight_bias = scope.config.number("norm_weight_bias", 0, zero=True)
        self.weight = scope.weights.declare([scope.piece("weight", Share.all(width))])

    def forward(self, input: Array, out: Array) -> None:
        ops.rms_norm(input, self.weight.array, self.eps, self.weight_bias, out)

    def add_and_forward(self, hidden: Array, residual: Array, factor: float) -> None:
        """Adds `factor * hidden` to `residual`, and leaves the norm of the sum in `hidden`."""
        if factor == 1:
            ops.fused_add_rms_norm(hidden, residual, self.weight.array, self.eps, self.weight_bias)
        else:
            ops.add(residual, hidden, factor, residual)
            self.forward(residual, hidden)
