"""What an engine is set up with: a model's shape, from `config.json`, and how to sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.rope import rope_frequencies
from infini.ops.runner.settings import Settings

DTYPES = ("float32", "float16", "bfloat16")

# What transformers assumes for a key that is left out, where it differs between model types.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}

# Settings that change the arithmetic, with the values we implement. The first is the default.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (None,),
    "quantization": (None,),
    "attention_chunk_size": (None,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "dual_chunk_attention_config": (None,),
}


@dataclass(frozen=True, eq=False)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context: int
    eps: float
    rope_frequencies: NDArray[np.float32]
    windows: tuple[int, ...]  # Per layer, how many earlier keys a token sees; -1 for all.
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @staticmethod
    def parse(config: Settings) -> ModelConfig:
        family = config.choice("model_type", (*_DEFAULTS,))
        architectures = [f"{family.capitalize()}ForCausalLM"]
        config.choice("architectures", (architectures,), architectures)
        config = Settings(config.origin, _DEFAULTS[family] | config.values)
        for key, supported in _SUPPORTED.items():
            config.choice(key, supported, supported[0])

        hidden_size = config.count("hidden_size")
        num_heads = config.count("num_attention_heads")
        num_kv_heads = config.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error("num_key_value_heads", f"a divisor of the {num_heads} heads")
        head_dim = config.count("head_dim", hidden_size // num_heads)
        if head_dim % 2 or head_dim > 512:
            raise config.error("head_dim", f"even and at most 512 (it comes to {head_dim})")
        num_layers = config.count("num_hidden_layers")
        if num_layers > 4096:
            raise config.error("num_hidden_layers", "at most 4096")
        context = config.count("max_position_embeddings")
        attention_bias = family in ("llama", "qwen3") and config.flag("attention_bias")
        return ModelConfig(
            vocab_size=config.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=config.count("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            context=context,
            eps=config.number("rms_norm_eps", 1e-6),
            rope_frequencies=rope_frequencies(config, head_dim, context),
            windows=_windows(config, family, num_layers),
            tied_embeddings=config.flag("tie_word_embeddings"),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and config.flag("mlp_bias"),
            qk_norm=family == "qwen3",
        )


def _windows(config: Settings, family: str, num_layers: int) -> tuple[int, ...]:
    if family == "llama":
        config.choice("sliding_window", (None,))
    enabled = family == "mistral" or config.flag("use_sliding_window")
    window = config.count("sliding_window") - 1 if enabled and config.has("sliding_window") else -1

    kinds = config.values.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else config.count("max_window_layers", 28, minimum=0)
        return tuple(window if layer >= first else -1 for layer in range(num_layers))
    known = ["full_attention"] + ["sliding_attention"] * (window >= 0)
    if (
        not isinstance(kinds, list)
        or len(kinds) != num_layers
        or any(k not in known for k in kinds)
    ):
        raise config.error("layer_types", f"a list of {num_layers} of {' or '.join(known)}")
    return tuple(window if kind == "sliding_attention" else -1 for kind in kinds)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
