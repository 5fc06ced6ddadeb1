"""The sizes that every model has. Each block reads its other settings itself."""

from __future__ import annotations

from dataclasses import dataclass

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
            context=config.count("max_position_embeddings"),
        )
