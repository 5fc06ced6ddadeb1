"""The parts of a model. Every arithmetic step in them is one of our operators.

A block reads its settings and declares its weights and state in a `Scope` when it is made, which
allocates nothing. It decides there which part of each weight this rank holds.
"""

from infini.ops.runner.blocks.attention import Attention, Heads, sliding_windows
from infini.ops.runner.blocks.config import ModelConfig
from infini.ops.runner.blocks.decoder import Decoder, Layer
from infini.ops.runner.blocks.mlp import Mlp
from infini.ops.runner.blocks.rope import Rope
from infini.ops.runner.blocks.scope import Scope

__all__ = [
    "Attention",
    "Decoder",
    "Heads",
    "Layer",
    "Mlp",
    "ModelConfig",
    "Rope",
    "Scope",
    "sliding_windows",
]
