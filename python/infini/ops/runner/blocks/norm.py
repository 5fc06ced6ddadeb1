"""RMS normalization. Every rank holds the whole weight."""

from infini import ops
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share


class RmsNorm:
    def __init__(self, scope: Scope, width: int) -> None:
        self.eps = scope.config.number("rms_norm_eps", 1e-6)
        self.weight = scope.weights.declare([scope.piece("weight", Share.all(width))])

    def forward(self, input: Array, out: Array) -> None:
        ops.rms_norm(input, self.weight.array, self.eps, out)

    def add_and_forward(self, hidden: Array, residual: Array, factor: float) -> None:
        """Adds `factor * hidden` to `residual`, and leaves the norm of the sum in `hidden`."""
        if factor == 1:
            ops.fused_add_rms_norm(hidden, residual, self.weight.array, self.eps)
        else:
            ops.add(residual, hidden, factor, residual)
            self.forward(residual, hidden)
