"""The parts of a model. Every arithmetic step in them is one of our operators.

A block reads its settings and declares its weights and state in a `Scope` when it is made, which
allocates nothing. It decides there which part of each weight this rank holds.
"""

from infini.ops.runner.blocks.attention import Attention, Heads, common_window, sliding_windows
from infini.ops.runner.blocks.config import ModelConfig, layer_types
from infini.ops.runner.blocks.decoder import Block, Decoder, Layer, Multipliers, ThenNorm
from infini.ops.runner.blocks.delta_rule import DeltaHeads, DeltaRule
from infini.ops.runner.blocks.expert_weights import ExpertNames, SharedExpert
from infini.ops.runner.blocks.experts import Experts
from infini.ops.runner.blocks.latent_attention import LatentAttention, LatentHeads
from infini.ops.runner.blocks.mlp import Mlp
from infini.ops.runner.blocks.rope import Rope
from infini.ops.runner.blocks.routing import Routing
from infini.ops.runner.blocks.scope import Scope

__all__ = [
    "Attention",
    "Block",
    "Decoder",
    "DeltaHeads",
    "DeltaRule",
    "ExpertNames",
    "Experts",
    "Heads",
    "LatentAttention",
    "LatentHeads",
    "Layer",
    "Mlp",
    "ModelConfig",
    "Multipliers",
    "Rope",
    "Routing",
    "Scope",
    "SharedExpert",
    "ThenNorm",
    "common_window",
    "layer_types",
    "sliding_windows",
]
