import math
from typing import ClassVar

import torch

from infini.ops._records import (
    TOKENS,
    Arguments,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
)

_Routing = tuple[torch.Tensor, torch.Tensor]  # Weights and ids.


def best_first(merits: torch.Tensor, count: int) -> torch.Tensor:
    return merits.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def routing(
    scores: torch.Tensor, merits: torch.Tensor, top_k: int, renormalize: bool, factor: float = 1.0
) -> _Routing:
    ids = best_first(merits, top_k)
    weights = scores.gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) if renormalize else weights) * factor, ids


def grouped_merits(merits: torch.Tensor, groups: int, kept_groups: int) -> torch.Tensor:
    by_group = merits.unflatten(1, (groups, -1))
    group_merits = by_group.topk(min(2, by_group.shape[-1])).values.sum(-1)
    kept = torch.zeros_like(group_merits).scatter(1, best_first(group_merits, kept_groups), 1)
    masked: torch.Tensor = by_group.masked_fill(kept[..., None] == 0, -math.inf)
    return masked.flatten(1)


def assert_routed(actual: list[torch.Tensor], expected: _Routing, experts: int) -> None:
    assert_close(actual[1], expected[1])
    assert_close(actual[0], expected[0], terms=experts)
    for sources in actual[2:]:
        assert_close(sources, torch.arange(sources.numel()).view(sources.shape[::-1]).T)


def _coarse(draw: Draw, *shape: int) -> torch.Tensor:
    """Many ties, and no two merits so close that fp32 could swap them."""
    return (torch.randint(-16, 16, shape) / 8).to(draw.float_dtype())


class _Router(Record):
    outputs: ClassVar[tuple[str, ...]]  # The weights, the ids, and perhaps the ids' places.

    def allocate(self, tokens: int, top_k: int, ids: torch.dtype = torch.int32) -> Arguments:
        dtypes = zip(self.outputs, (torch.float32, ids, torch.int32), strict=False)
        return {name: poisoned((tokens, top_k), dtype) for name, dtype in dtypes}

    def verify_choice(
        self, r: Values, scores: torch.Tensor, bias: torch.Tensor | None, factor: float = 1.0
    ) -> None:
        actual = [getattr(r, name) for name in self.outputs]
        merits = scores if bias is None else scores + bias
        expected = routing(scores, merits, actual[0].shape[1], r.renormalize, factor)
        assert_routed(actual, expected, scores.shape[1])


class _Gate(_Router):
    bias: ClassVar[str]

    def sample(self, make: Make) -> Arguments:
        inputs = {"gating_output": make.values(TOKENS, 16), "renormalize": True}
        return inputs | self.allocate(TOKENS, 2)

    def random(self, draw: Draw) -> Arguments:
        tokens, experts = draw.size(17), draw.size(520, 1)
        return {
            "gating_output": _coarse(draw, tokens, experts),
            self.bias: draw.maybe(_coarse(draw, experts)),
            "renormalize": draw.flag(),
            **self.allocate(tokens, draw.size(min(experts, 33)), draw.index_dtype()),
        }

    def functional_keywords(self, a: Values) -> Arguments:
        return {"topk": a.topk_weights.shape[1]}


class TopkSoftmax(_Gate):
    outputs, bias = ("topk_weights", "topk_indices", "token_expert_indices"), "bias"

    def verify(self, a: Values, r: Values) -> None:
        self.verify_choice(r, a.gating_output.double().softmax(1), a.bias)


class TopkSigmoid(_Gate):
    outputs, bias = ("topk_weights", "topk_ids", "token_expert_indices"), "e_score_correction_bias"

    def sample(self, make: Make) -> Arguments:
        return super().sample(make) | {"routed_scaling_factor": 2.5}

    def random(self, draw: Draw) -> Arguments:
        return super().random(draw) | {"routed_scaling_factor": 1.0}

    def verify(self, a: Values, r: Values) -> None:
        scores = a.gating_output.double().sigmoid()
        self.verify_choice(r, scores, a.e_score_correction_bias, a.routed_scaling_factor)


class TopksoftmaxInfinilm(_Router):
    outputs = "values", "indices"

    def sample(self, make: Make) -> Arguments:
        inputs = {"input": make.values(TOKENS, 16), "topk": 2, "norm": True}
        return inputs | self.allocate(TOKENS, 2)

    def random(self, draw: Draw) -> Arguments:
        x = _coarse(draw, draw.size(17), draw.size(520, 1))
        top_k = draw.size(min(x.shape[1], 33))
        outputs = self.allocate(len(x), top_k, draw.index_dtype())
        return {"input": x, "topk": top_k, "norm": draw.flag()} | outputs

    def verify(self, a: Values, r: Values) -> None:
        x = a.input.double()
        assert_routed([r.values, r.indices], routing(x.softmax(1), x, a.topk, a.norm), x.shape[1])


class GroupedTopk(_Router):
    outputs = "topk_values", "topk_indices"

    def sample(self, make: Make) -> Arguments:
        inputs = {"scores": make.values(TOKENS, 16), "bias": make.values(16, dtype=torch.float32)}
        choice = {"num_expert_group": 4, "topk_group": 2, "topk": 2, "scoring_func": 1}
        weighing = {"renormalize": True, "routed_scaling_factor": 2.5}
        return inputs | choice | weighing | self.allocate(TOKENS, 2)

    def random(self, draw: Draw) -> Arguments:
        tokens, groups, group_size = draw.size(17), draw.size(33, 1), draw.size(33, 1)
        experts, kept = groups * group_size, draw.integer(1, groups)
        top_k = draw.size(min(kept * group_size, 33))
        inputs = {"scores": _coarse(draw, tokens, experts), "bias": _coarse(draw, experts)}
        choice = {"num_expert_group": groups, "topk_group": kept, "topk": top_k, "scoring_func": 0}
        weighing = {"renormalize": False, "routed_scaling_factor": -2.0}
        return inputs | choice | weighing | self.allocate(tokens, top_k, draw.index_dtype())

    def verify(self, a: Values, r: Values) -> None:
        scores = a.scores.double().sigmoid() if a.scoring_func else a.scores.double()
        merits = grouped_merits(scores + a.bias, a.num_expert_group, a.topk_group)
        expected = routing(scores, merits, a.topk, a.renormalize, a.routed_scaling_factor)
        assert_routed([r.topk_values, r.topk_indices], expected, 1)
