"""The model families. Each module here is a `Family`, named after its `model_type`."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Protocol, cast

from infini.ops.runner.blocks import Decoder, Scope
from infini.ops.runner.checkpoint import Settings, Source
from infini.ops.runner.devices import Arrays, Ranks


class Family(Protocol):
    DEFAULTS: Mapping[str, object]  # What transformers assumes for a key that a config leaves out.

    def build(self, scope: Scope) -> Decoder: ...


def model_types() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def family_of(config: Settings) -> Family:
    model_type = config.choice("model_type", model_types())
    architectures = [f"{model_type.capitalize()}ForCausalLM"]
    config.choice("architectures", (architectures,), architectures)
    return cast(Family, importlib.import_module(f"{__name__}.{model_type}"))


def build_model(source: Source, ranks: Ranks) -> Decoder:
    """Checks the config and makes the blocks. It neither fetches nor allocates a weight."""
    family = family_of(source.config)
    config = Settings(source.config.origin, {**family.DEFAULTS, **source.config.values})
    return family.build(Scope(config, ranks))


def load_weights(source: Source, arrays: Arrays, ranks: Ranks, dtype: str | None = None) -> Decoder:
    model = build_model(source, ranks)
    model.load(source, arrays, dtype)
    return model
