"""Where a model's settings, text and tensors come from. Nothing here knows a family or a block."""

from infini.ops.runner.checkpoint.folder import Checkpoint
from infini.ops.runner.checkpoint.generation import GenerationConfig, Sampling
from infini.ops.runner.checkpoint.opening import open_checkpoint
from infini.ops.runner.checkpoint.presets import PRESETS
from infini.ops.runner.checkpoint.random_weights import RandomWeights
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import (
    FLOATS,
    GGUF_BLOCKS,
    Expectations,
    Expected,
    Source,
    Tensors,
)
from infini.ops.runner.checkpoint.stacks import StackSlice
from infini.ops.runner.checkpoint.text import Detokenizer, Message, Prompt, Text
from infini.ops.runner.checkpoint.text_part import MULTIMODAL_TYPES, renaming_for

__all__ = [
    "FLOATS",
    "GGUF_BLOCKS",
    "MULTIMODAL_TYPES",
    "PRESETS",
    "Checkpoint",
    "Detokenizer",
    "Expectations",
    "Expected",
    "GenerationConfig",
    "Message",
    "Prompt",
    "RandomWeights",
    "Sampling",
    "Settings",
    "Source",
    "StackSlice",
    "Tensors",
    "Text",
    "open_checkpoint",
    "renaming_for",
]
