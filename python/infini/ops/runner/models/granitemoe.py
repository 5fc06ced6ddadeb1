"""Granite MoE: Granite with experts in place of each MLP."""

from infini.ops.runner import blocks
from infini.ops.runner.models import granite

DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_STACKS = "input_linear.weight", "output_linear.weight"
_NAMES = [
    blocks.ExpertNames("block_sparse_moe.router.layer", "block_sparse_moe", _STACKS),
    *blocks.ExpertNames.of_transformers("block_sparse_moe.router", "block_sparse_moe.experts"),
]


def build(scope: blocks.Scope) -> blocks.Decoder:
    routing = blocks.Routing.parse(scope.config, "num_local_experts")
    width = scope.config.count("intermediate_size")
    return granite.build_around(scope, lambda layer: blocks.Experts(layer, routing, width, _NAMES))
