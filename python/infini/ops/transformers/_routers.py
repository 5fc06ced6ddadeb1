"""What replaces the `forward` of a router. Each gives its logits, and each token's weights and
experts."""

from typing import Any

import torch
from torch import Tensor

from infini.ops import functional
from infini.ops._frameworks.torch import TORCH
from infini.ops._limits import MAX_EXPERTS, SIGMOID_SCORES
from infini.ops.transformers._operands import DTYPES, TYPES, are_supported

Routing = tuple[Tensor, Tensor, Tensor]


def _logits(router: Any, tokens: Tensor, bias: Any, dtype: torch.dtype) -> Tensor | None:
    weight = router._parameters.get("weight")
    if weight is None or not are_supported(tokens, weight, bias) or len(weight) > MAX_EXPERTS:
        return None
    if torch._C._is_any_autocast_enabled():  # It would change the dtypes of the stock results.
        return None
    logits = tokens.new_empty(tokens.shape[0], len(weight), dtype=dtype)
    TORCH.run("linear", tokens, weight, bias, logits)
    return logits


def _renormalized_softmax(router: Any, tokens: Tensor, bias: Any) -> Routing | None:
    if (logits := _logits(router, tokens, bias, tokens.dtype)) is None:
        return None
    weights, ids, sources = (
        logits.new_empty(logits.shape[0], router.top_k, dtype=dtype)
        for dtype in (torch.float32, torch.int64, torch.int32)
    )
    TORCH.run("topk_softmax", logits, None, None, True, weights, ids, sources)
    return logits, weights.to(logits.dtype), ids


def softmax(self: Any, input: Tensor) -> Routing | None:
    return _renormalized_softmax(self, input.reshape(-1, self.hidden_dim), None)


def biased(self: Any, input: Tensor) -> Routing | None:
    if input.dim() != 2:
        return None
    return _renormalized_softmax(self, input, self._parameters.get("bias", False))


def grouped(self: Any, input: Tensor) -> Routing | None:
    """The stock code leaves a token's experts in no order. Here the best comes first."""
    bias, groups = self.e_score_correction_bias, self.num_group
    # With too few experts in the best groups, the stock choice among the others is arbitrary.
    if self.top_k > self.topk_group * (self.num_experts // groups):
        return None
    if type(bias) not in TYPES or bias.dtype not in DTYPES:
        return None
    logits = _logits(self, input.reshape(-1, self.hidden_dim), None, torch.float32)
    if logits is None:
        return None
    weights, ids = functional.grouped_topk(
        logits,
        groups,
        self.topk_group,
        self.top_k,
        bool(self.norm_topk_prob),
        float(self.routed_scaling_factor),
        bias,
        SIGMOID_SCORES,
    )
    return logits, weights, ids.long()
