"""The gated MLP. A rank holds a part of its width: rows of gate and up, and columns of down."""

from infini.ops.runner.blocks.config import require_silu
from infini.ops.runner.blocks.linear import Linear
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import State
from infini.ops.runner.blocks.step import Buffers, Step
from infini.ops.runner.devices.ranks import Share


class Mlp:
    """`activation` is one of `act_and_mul`'s, for a family that does not go by `hidden_act`."""

    def __init__(
        self, scope: Scope, width: int, *, bias: bool = False, activation: str | None = None
    ) -> None:
        if activation is None:
            require_silu(scope.config)
        self._activation = activation or "silu"
        hidden = Share.all(scope.config.count("hidden_size"))
        inner = scope.share(width)
        self._ranks, self._width = scope.ranks, inner.size
        self._gate_up = Linear(scope, hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self._down = Linear(scope, inner, {"down_proj": hidden}, bias=bias)

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        gated = buffers.shared(Buffers.new, self._width)
        self._gate_up.forward_gated(buffers.hidden, gated, buffers, self._activation)
        self._down.forward(gated, buffers.hidden)
        self._ranks.sum(buffers.hidden)
