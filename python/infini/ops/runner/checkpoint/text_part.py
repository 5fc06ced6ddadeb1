"""A model that also sees images holds its language model under other keys and other names."""

import json
import re
from collections.abc import Callable

from infini.ops.runner.checkpoint.settings import Settings

# The language model of each has the same `model_type` with `_text` after it.
MULTIMODAL_TYPES = ("gemma3", "qwen3_5", "qwen3_5_moe")
VISION_TENSORS = tuple(
    f"{parent}{module}."
    for parent in ("", "model.")
    for module in ("vision_tower", "multi_modal_projector", "visual")
)
_KEYS_OF_THE_WHOLE = [
    *("model_type", "architectures", "dtype", "torch_dtype"),
    *("quantization_config", "quantization", "compression_config"),
    *("tokenizer_class", "transformers_weights"),
]


def is_multimodal(config: Settings) -> bool:
    return config.values.get("model_type") in MULTIMODAL_TYPES


def text_config(config: Settings) -> Settings:
    """The language model's settings, with those that describe the whole checkpoint."""
    if not (is_multimodal(config) and config.has("text_config")):
        return config
    text = config.section("text_config")
    whole = {key: config.values[key] for key in _KEYS_OF_THE_WHOLE if config.has(key)}
    whole["eos_token_id"] = sorted(
        config.token_ids("eos_token_id") | text.token_ids("eos_token_id")
    )
    if config.flag("tie_word_embeddings"):
        whole["tie_word_embeddings"] = True
    return Settings(config.origin, text.values | whole)


def inside_the_model(name: str) -> str:
    """As Qwen3.5 is published, and as transformers 5 names its modules."""
    return re.sub(r"^model\.", "model.language_model.", name)


def around_the_model(name: str) -> str:
    """As Gemma 3 is published."""
    return f"language_model.{name}"


def renaming_for(settings: Settings) -> Callable[[str], str] | None:
    """Turns our name of a module into a quantization config's, if the two differ."""
    text = json.dumps(settings.values)
    if re.search(r"language_model[\\.]+(model|lm_head)", text):
        return around_the_model
    return inside_the_model if "language_model" in text else None
