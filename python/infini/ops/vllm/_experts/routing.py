"""The router's product, and the choice of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from infini.ops import functional
from infini.ops._limits import SCORES_AS_GIVEN, SIGMOID_SCORES
from infini.ops.vllm._dense import LinearMethod


class InfiniGateLinear(GateLinear):
    """The router of some models. That of the others is an ordinary linear layer."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.quant_method = LinearMethod()

    def forward(self, x: Tensor) -> Any:
        if x.dtype != self.weight.dtype or self.out_dtype not in (None, x.dtype, torch.float32):
            return super().forward(x)
        return functional.linear(x, self.weight, self.bias, out_dtype=self.out_dtype), None


def _bias_of(stock: FusedMoERouter) -> Tensor | None:
    return getattr(stock, "e_score_correction_bias", None)


def _drops_groups(stock: FusedMoERouter) -> bool:
    return isinstance(stock, GroupedTopKRouter) and stock.topk_group < stock.num_expert_group


def why_not_routed(stock: FusedMoERouter) -> str | None:
    if type(stock) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return f"the model routes with a {type(stock).__name__}"
    if stock.scoring_func not in ("softmax", "sigmoid"):
        return f"its scores are {stock.scoring_func}"
    if getattr(stock, "_hash_indices_table", None) is not None:
        return "a table of tokens names the experts"
    if isinstance(stock, GroupedTopKRouter):
        size, left_over = divmod(stock.global_num_experts, stock.num_expert_group)
        if left_over or size < 2 or size * stock.topk_group < stock.top_k:
            return f"{stock.global_num_experts} experts are in {stock.num_expert_group} groups"
    if _drops_groups(stock) and _bias_of(stock) is None:
        return "a group counts as its one best expert"
    return None


class Router(BaseRouter):
    """Chooses as `stock` would, and multiplies the weights by a further `scale`."""

    def __init__(self, stock: BaseRouter, scale: float) -> None:
        super().__init__(stock.top_k, stock.global_num_experts, stock.eplb_state)
        self._stock = stock
        self._scale = float(scale * getattr(stock, "routed_scaling_factor", 1))

    @property
    def routing_method_type(self) -> RoutingMethodType:
        return self._stock.routing_method_type

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        stock, bias = self._stock, _bias_of(self._stock)
        is_sigmoid, choice = stock.scoring_func == "sigmoid", (self.top_k, stock.renormalize)
        if _drops_groups(stock):
            return functional.grouped_topk(
                router_logits if is_sigmoid else functional.softmax(router_logits, -1),
                stock.num_expert_group,
                stock.topk_group,
                *choice,
                self._scale,
                bias,
                SIGMOID_SCORES if is_sigmoid else SCORES_AS_GIVEN,
            )
        if is_sigmoid:
            return functional.topk_sigmoid(router_logits, *choice, bias, self._scale)[:2]
        weights, ids, _ = functional.topk_softmax(router_logits, *choice, bias)
        return weights if self._scale == 1 else weights.mul_(self._scale), ids
