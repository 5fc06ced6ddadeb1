"""A model of a given shape with random weights, for measuring speed with no download."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, Expectations
from infini.ops.runner.checkpoint.text import Detokenizer, Text
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

PRESETS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
    },
    "granite-3.1-1b-a400m": {
        "model_type": "granitemoe",
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1500000.0,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
}


class _NumberedDetokenizer:
    def __call__(self, token: int) -> str:
        return f"{token} "

    def finish(self) -> str:
        return ""


class _NumberedText(Text):
    """Stands in for a tokenizer: a prompt is its bytes, and tokens print as their ids."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode_batch(self, prompts: Sequence[str], *, chat: bool) -> list[list[int]]:
        encoded = (prompt.encode(errors="replace") for prompt in prompts)
        return [[byte % self._vocab_size for byte in data] for data in encoded]

    def decoder(self, prompt: Sequence[int] = ()) -> Detokenizer:
        return _NumberedDetokenizer()


class RandomWeights:
    """A `Source` made from the name of a preset or the path of a `config.json`."""

    generation = GenerationConfig()

    def __init__(self, shape: str) -> None:
        path = Path(os.path.expanduser(shape))
        if shape in PRESETS:
            self.config = Settings(shape, PRESETS[shape])
        elif path.exists():
            self.config = Settings.read(path / "config.json" if path.is_dir() else path)
        else:
            presets = ", ".join(PRESETS)
            raise RunnerError(f"--random-weights must be {presets} or a config.json, got {shape!r}")
        if self.config.has("quantization_config"):
            raise self.config.error(
                "quantization_config", "absent for random weights, which --quantize quantizes"
            )
        self.quantization = Settings(shape, {})

    def text(self) -> Text:
        return _NumberedText(self.config.count("vocab_size", 256))

    def dtype(self) -> str:
        key = "dtype" if self.config.has("dtype") else "torch_dtype"
        return self.config.choice(key, DTYPES, "bfloat16")

    def has(self, name: str) -> bool:
        return False

    def check(self, expected: Expectations) -> None:
        pass

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        arrays.fill_normal(out, mean, self._deviation(name), seed=zlib.crc32(name.encode()))

    def map(self, name: str) -> NDArray[Any]:
        raise RunnerError(f"random weights are floats, and have no {name}")

    def _deviation(self, name: str) -> float:
        # Random attention is an average, which makes all tokens alike within a few layers. They
        # would then choose the same experts, so here the embedding outweighs it.
        if self.config.has("num_experts_per_tok"):
            if name.endswith("embed_tokens.weight"):
                return 1.0
            if name.endswith("o_proj.weight"):
                return 0.002
        return 0.02
