"""A mixture of experts: a router picks a few gated MLPs for each token, and weighs their results.

A rank holds the whole router and some of the experts, each of them whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini import ops
from infini.ops.runner.blocks.expert_weights import Bank, ExpertNames, ExpertWeights
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, State, StateArray
from infini.ops.runner.blocks.step import Buffers, Step
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Array, Layout
from infini.ops.runner.errors import RunnerError

_MAX_EXPERTS = 4096  # Of `topk_softmax`.


class Routing(NamedTuple):
    num_experts: int
    top_k: int
    renormalize: bool  # Whether a token's weights sum to 1, or are its softmax over all experts.

    @staticmethod
    def parse(config: Settings, key: str, *, renormalize: bool = True) -> Routing:
        """`key` is the one that counts the experts."""
        num_experts, top_k = config.count(key), config.count("num_experts_per_tok")
        if num_experts > _MAX_EXPERTS:
            raise config.error(key, f"at most {_MAX_EXPERTS}")
        if top_k > num_experts:
            raise config.error("num_experts_per_tok", f"at most the {num_experts} experts")
        return Routing(num_experts, top_k, renormalize)


class _Choices:
    def __init__(self, buffers: Buffers, routing: Routing) -> None:
        self.logits = buffers.new(routing.num_experts, "float32")
        self.weights = buffers.new(routing.top_k, "float32")
        self.ids = buffers.new(routing.top_k, "int32")
        self.sources = buffers.new(routing.top_k, "int32")


class Experts:
    """`scope` is the layer's, and `names` are the ways in which checkpoints name the weights."""

    def __init__(
        self, scope: Scope, routing: Routing, width: int, names: Sequence[ExpertNames]
    ) -> None:
        scope.config.choice("hidden_act", ("silu", "swish"), "silu")
        self._ranks, self.routing = scope.ranks, routing
        if self._ranks.size > routing.num_experts:
            raise RunnerError(
                f"{self._ranks.size} ranks cannot share {routing.num_experts} experts"
            )
        self.weights = ExpertWeights(scope, self._ranks.share(routing.num_experts), width, names)
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """Each bank's `expert_map`."""
        layout = Layout((self.routing.num_experts,), "int32")
        return [StateArray(layout, partial(self._expert_map, bank)) for bank in self.weights.banks]

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        hidden, x = buffers.hidden, buffers.shared(_Choices, self.routing)
        ops.linear(hidden, self.weights.router, None, x.logits)
        ops.topk_softmax(
            x.logits, None, None, self.routing.renormalize, x.weights, x.ids, x.sources
        )
        input, banks = hidden, self.weights.banks
        if len(banks) > 1:
            input, term = buffers.shared(_two_buffers, hidden.shape[1])
            ops.copy(hidden, False, input)
        for index, (bank, expert_map) in enumerate(zip(banks, state[self], strict=True)):
            ops.fused_experts(
                input,
                bank.gate_up.array,
                bank.down.array,
                x.weights,
                x.ids,
                expert_map=expert_map if len(bank.experts) < self.routing.num_experts else None,
                w1_format=bank.gate_up.format or "",
                w2_format=bank.down.format or "",
                quantize_input=bank.gate_up.quantize_input or bank.down.quantize_input,
                out=term if index else hidden,
            )
            if index:
                ops.add(hidden, term, hidden)
        self._ranks.sum(hidden)

    def _expert_map(self, bank: Bank) -> NDArray[np.int32]:
        places = np.full(self.routing.num_experts, -1, np.int32)
        places[list(bank.experts)] = range(len(bank.experts))
        return places


def _two_buffers(buffers: Buffers, width: int) -> tuple[Array, Array]:
    return buffers.new(width), buffers.new(width)
