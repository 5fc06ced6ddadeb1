"""The model families. Each module here is a `Family`, named after its `model_type`."""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from typing import Protocol, cast

from infini.ops.runner.blocks import Decoder, Scope
from infini.ops.runner.checkpoint import MULTIMODAL_TYPES, Settings, Source
from infini.ops.runner.devices import Arrays, Ranks
from infini.ops.runner.quantization import method_of


class Family(Protocol):
    DEFAULTS: Mapping[str, object]  # What transformers assumes for a key that a config leaves out.

    def build(self, scope: Scope) -> Decoder: ...


def model_types() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def _family_of(config: Settings) -> Family:
    """As in transformers, `model_type` decides, whatever the spelling in `architectures`."""
    text_parts = tuple(f"{model_type}_text" for model_type in MULTIMODAL_TYPES)
    model_type = config.choice("model_type", model_types() + text_parts).removesuffix("_text")
    if re.search(
        r"For(?!CausalLM|ConditionalGeneration)[A-Z]", str(config.values.get("architectures"))
    ):
        raise config.error("architectures", "a model that generates text")
    return cast(Family, importlib.import_module(f"{__name__}.{model_type}"))


def build_model(source: Source, ranks: Ranks, quantize: str | None = None) -> Decoder:
    """Checks the config and makes the blocks. It neither fetches nor allocates a weight."""
    family = _family_of(source.config)
    config = source.config.with_defaults(family.DEFAULTS)
    quantization = method_of(source, quantize, ranks.device)
    return family.build(Scope(config, ranks, quantization=quantization))


def load_weights(
    source: Source,
    arrays: Arrays,
    ranks: Ranks,
    dtype: str | None = None,
    quantize: str | None = None,
) -> Decoder:
    model = build_model(source, ranks, quantize)
    model.load(source, arrays, dtype)
    return model
