"""The settings that several blocks share. Each block reads its other settings itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from infini.ops.runner.blocks.rope import stretched_context
from infini.ops.runner.checkpoint import Settings

_MAX_LAYERS = 4096


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    context: int

    @staticmethod
    def parse(config: Settings) -> ModelConfig:
        num_layers = config.count("num_hidden_layers")
        if num_layers > _MAX_LAYERS:
            raise config.error("num_hidden_layers", f"at most {_MAX_LAYERS}")
        return ModelConfig(
            vocab_size=config.count("vocab_size"),
            hidden_size=config.count("hidden_size"),
            num_layers=num_layers,
            context=max(config.count("max_position_embeddings"), stretched_context(config)),
        )


def require_silu(config: Settings) -> None:
    config.choice("hidden_act", ("silu", "swish"), "silu")


def layer_types(config: Settings, known: Sequence[str], *, period: int = 1) -> list[str]:
    """Each layer's kind. Without `layer_types`, the last layer of every `period` is the first of
    the `known` kinds, and the others are the last."""
    num_layers = ModelConfig.parse(config).num_layers
    kinds = config.values.get("layer_types")
    if kinds is None:
        return [known[-1 if (layer + 1) % period else 0] for layer in range(num_layers)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != num_layers
        or any(kind not in known for kind in kinds)
    ):
        raise config.error("layer_types", f"a list of {num_layers} of {' or '.join(known)}")
    return kinds
