"""Qwen3.5 with experts in place of each MLP, and a shared one that has a gate."""

from infini.ops.runner import blocks
from infini.ops.runner.models import qwen3_5

DEFAULTS = qwen3_5.COMMON_DEFAULTS | {
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
}
_NAMES = blocks.ExpertNames.of_transformers("mlp.gate", "mlp.experts")


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    config.require(norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    routing = blocks.Routing.parse(config, "num_experts")
    width = config.count("moe_intermediate_size")
    shared_width = config.count("shared_expert_intermediate_size")
    shared = blocks.SharedExpert("mlp.shared_expert", shared_width, "mlp.shared_expert_gate")
    return qwen3_5.build_around(
        scope, lambda layer: blocks.Experts(layer, routing, width, _NAMES, shared=shared)
    )
