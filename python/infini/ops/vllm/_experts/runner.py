"""A whole layer: the routed experts in one opaque operator, and then the shared ones.

vLLM's own operator claims to change its input, which can cost a copy, and it runs shared experts on
a second stream, where no launch overlaps with ours and no graph pass sees them.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

from infini.ops import functional
from infini.ops.vllm import _report
from infini.ops.vllm._experts.method import ExpertsMethod, InfiniRoutedExperts, leave_to_vllm
from infini.ops.vllm._experts.routing import Router, why_not_routed


class InfiniMoERunner(MoERunner):
    router: Any
    routed_scaling_factor: float

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not isinstance(self.routed_experts, InfiniRoutedExperts):
            leave_to_vllm(f"they are a {type(self.routed_experts).__name__}")
        if not isinstance(self._quant_method, ExpertsMethod):
            return
        self._forward_entry = self._routed_and_shared
        if reason := why_not_routed(self.router):
            _report.theirs("routing", reason)
            return
        _report.ours("routing")
        # The factor goes into the weights, unless the model counts on vLLM to keep fp16 in range.
        scale = 1.0
        if self.moe_config.in_dtype != torch.float16 or self.shared_experts is None:
            scale, self.routed_scaling_factor = self.routed_scaling_factor, scale
        self.router = Router(self.router, scale)

    def routed(self, x: Tensor, logits: Tensor, input_ids: Tensor | None) -> Tensor:
        if self.gate is not None:
            logits, _ = self.gate(x)
        weights, ids = self.router.select_experts(x, logits, input_ids=input_ids)
        out: Tensor = self.routed_experts.forward_modular(x, weights, ids)
        return out

    def _routed_and_shared(
        self,
        x: Tensor,
        logits: Tensor,
        shared_input: Tensor | None,
        input_ids: Tensor | None,
        layer_name: LayerNameType,
        unpadded_width: int,
    ) -> Any:
        """Stands for vLLM's operator. `forward` scales and adds the parts of a pair."""
        routed = torch.ops.vllm.infini_experts(x, logits, input_ids, layer_name)
        if self.shared_experts is None:
            return routed
        mlp = self.shared_experts._layer
        shared = mlp(shared_input)
        is_final = self.routed_scaling_factor == 1 and self.routed_output_transform is None
        # An MLP with a gate ends in a kernel of Inductor's, which can add as well.
        if is_final and getattr(mlp, "expert_gate", None) is None:
            return functional.add(shared, routed)
        return shared, routed


def _routed(
    x: Tensor, logits: Tensor, input_ids: Tensor | None, layer_name: LayerNameType
) -> Tensor:
    layer: InfiniMoERunner = moe_runner.get_layer_from_name(
        moe_runner._resolve_layer_name(layer_name)
    )
    return layer.routed(x, logits, input_ids)


def define_operator() -> None:
    direct_register_custom_op(
        "infini_experts", _routed, fake_impl=lambda x, *others: x.new_empty(x.shape)
    )
