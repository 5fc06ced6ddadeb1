"""A mixture of experts: a router picks a few gated MLPs for each token, and weighs their results.

A shared expert is one more of them, which every token picks, so it costs no launch of its own.

A rank holds the whole router and some of the experts, each of them whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from infini import ops
from infini.ops._limits import MAX_EXPERTS
from infini.ops.runner.blocks.config import require_silu
from infini.ops.runner.blocks.expert_weights import Bank, ExpertNames, ExpertWeights, SharedExpert
from infini.ops.runner.blocks.routing import Choices, Routing
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, State, StateArray
from infini.ops.runner.blocks.step import Buffers, Step
from infini.ops.runner.devices.arrays import Array, Layout
from infini.ops.runner.devices.ranks import Share
from infini.ops.runner.errors import RunnerError


class Experts:
    """`scope` is the layer's, and `names` are the ways in which checkpoints name the weights.

    `activation` is a name of `act_and_mul`'s and its parameters. With `bias`, the router and each
    matrix have one.
    """

    def __init__(
        self,
        scope: Scope,
        routing: Routing,
        width: int,
        names: Sequence[ExpertNames],
        *,
        shared: SharedExpert | None = None,
        bias: bool = False,
        activation: tuple[str, Sequence[float]] = ("silu", ()),
    ) -> None:
        require_silu(scope.config)
        self._ranks, self.routing, self._activation = scope.ranks, routing, activation
        self._ranks.require_one_each(routing.num_experts, "experts")
        self._count = routing.num_experts + bool(shared)
        if self._count > MAX_EXPERTS:
            raise RunnerError(f"a layer may have {MAX_EXPERTS} experts, the shared one included")
        self._sizes = routing, bool(shared), bool(shared and shared.gate)
        self.weights = ExpertWeights(scope, routing.num_experts, width, names, shared, bias=bias)

        router, experts = scope / names[0].router, Share.all(routing.num_experts)
        self._router_bias = self._score_bias = None
        if bias:
            self._router_bias = scope.weights.declare([router.piece("bias", experts)])
        if routing.groups:
            piece = router.piece("e_score_correction_bias", experts)
            self._score_bias = scope.weights.declare([piece], "float32")
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """Each bank's `expert_map`."""
        layout = Layout((self._count,), "int32")
        return [StateArray(layout, partial(self._expert_map, bank)) for bank in self.weights.banks]

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        hidden, x = buffers.hidden, buffers.shared(Choices, self._sizes)
        router_bias = self._router_bias and self._router_bias.array
        ops.linear(hidden, self.weights.router, router_bias, x.logits)
        x.choose(self._score_bias and self._score_bias.array)
        input, banks = hidden, self.weights.banks
        if len(banks) > 1:
            input, term = buffers.shared(_two_buffers, hidden.shape[1])
            ops.copy(hidden, False, input)
        activation, activation_params = self._activation
        for index, (bank, expert_map) in enumerate(zip(banks, state[self], strict=True)):
            ops.fused_experts(
                input,
                bank.gate_up.array,
                bank.down.array,
                x.weights,
                x.ids,
                expert_map=expert_map if len(bank.experts) < self._count else None,
                w1_bias=bank.gate_up_bias,
                w2_bias=bank.down_bias,
                activation=activation,
                activation_params=activation_params,
                w1_format=bank.gate_up.format or "",
                w2_format=bank.down.format or "",
                quantize_input=bank.gate_up.quantize_input or bank.down.quantize_input,
                out=term if index else hidden,
            )
            if index:
                ops.add(hidden, term, hidden)
        self._ranks.sum(hidden)

    def _expert_map(self, bank: Bank) -> NDArray[np.int32]:
        places = np.full(self._count, -1, np.int32)
        places[list(bank.experts)] = range(len(bank.experts))
        return places


def _two_buffers(buffers: Buffers, width: int) -> tuple[Array, Array]:
    return buffers.new(width), buffers.new(width)
