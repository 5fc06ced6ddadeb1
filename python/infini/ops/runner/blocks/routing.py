"""Which experts a token goes to, and their weights. Every rank routes every token."""

from __future__ import annotations

from typing import NamedTuple

from infini import ops
from infini.ops._limits import MAX_EXPERTS, SIGMOID_SCORES
from infini.ops.runner.blocks.step import Buffers
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Array


class Groups(NamedTuple):
    """Routing by sigmoids and a learned bias, within the best groups of neighbouring experts."""

    num_groups: int
    top_k: int
    scale: float  # Of the weights.


class Routing(NamedTuple):
    num_experts: int
    top_k: int
    renormalize: bool  # Whether a token's weights are made to sum to 1.
    groups: Groups | None = None  # Without them, the scores are a softmax over all experts.

    @staticmethod
    def parse(config: Settings, *keys: str, renormalize: bool = True) -> Routing:
        """The first of `keys` that is set counts the experts."""
        key = next(filter(config.has, keys), keys[-1])
        num_experts, top_k = config.count(key), config.count("num_experts_per_tok")
        if num_experts > MAX_EXPERTS:
            raise config.error(key, f"at most {MAX_EXPERTS}")
        if top_k > num_experts:
            raise config.error("num_experts_per_tok", f"at most the {num_experts} experts")
        return Routing(num_experts, top_k, renormalize)

    def in_groups(self, config: Settings) -> Routing:
        count = config.count("n_group")
        size, left_over = divmod(self.num_experts, count)
        if left_over or size < 2:
            raise config.error(
                "n_group", f"a count of equal groups of 2 or more, in {self.num_experts} experts"
            )
        top_k = config.count("topk_group", minimum=-(-self.top_k // size), maximum=count)
        return self._replace(groups=Groups(count, top_k, config.number("routed_scaling_factor")))


class Choices:
    """Each token's experts. A shared expert is one more choice, whose id follows the others'.

    `sizes` also says whether there is one, and whether the router has a last row for its weight.
    """

    def __init__(self, buffers: Buffers, sizes: tuple[Routing, bool, bool]) -> None:
        self._routing, has_shared, self._has_shared_gate = sizes
        num_experts, top_k, *_ = self._routing
        self.logits = buffers.new(num_experts + self._has_shared_gate, "float32")
        self.weights = buffers.new(top_k + has_shared, "float32")
        self.ids = buffers.new(top_k + has_shared, "int32")
        ops.fill(self.weights, 1, self.weights)
        ops.fill(self.ids, num_experts, self.ids)

        self._routed = self.logits[:, :num_experts], self.weights[:, :top_k], self.ids[:, :top_k]
        self._shared = self.logits[:, num_experts:], self.weights[:, top_k:]
        self._sources = buffers.new(top_k, "int32")

    def choose(self, score_bias: Array | None) -> None:
        """From the `logits`. Only routing in groups has a `score_bias`."""
        _, top_k, renormalize, groups = self._routing
        logits, weights, ids = self._routed
        if groups is None:
            ops.topk_softmax(logits, None, None, renormalize, weights, ids, self._sources)
        else:
            ops.grouped_topk(
                logits,
                score_bias,
                num_expert_group=groups.num_groups,
                topk_group=groups.top_k,
                topk=top_k,
                renormalize=renormalize,
                routed_scaling_factor=groups.scale,
                scoring_func=SIGMOID_SCORES,
                topk_values=weights,
                topk_indices=ids,
            )
        if self._has_shared_gate:
            ops.sigmoid(*self._shared)
