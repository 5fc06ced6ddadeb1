"""From a GGUF file's metadata to what `config.json` and `generation_config.json` would say."""

from collections.abc import Container
from typing import Any

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.errors import RunnerError

# Mistral is stored as `llama`, and so is Mixtral, with experts.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gemma3": "gemma3",
    "gpt-oss": "gpt_oss",
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_GRANITE_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_YARN = {
    f"rope.scaling.{key}": name
    for key, name in {
        "original_context_length": "original_max_position_embeddings",
        "yarn_attn_factor": "attention_factor",
        "yarn_beta_fast": "beta_fast",
        "yarn_beta_slow": "beta_slow",
        "yarn_truncate": "truncate",
    }.items()
}
# Beyond those that every architecture may have.
_OWN_KEYS = {
    "granite": {*_GRANITE_MULTIPLIERS},
    "granitemoe": {*_GRANITE_MULTIPLIERS},
    "gemma3": {"attention.sliding_window", "rope.freq_base_swa"},
    "gpt-oss": {"attention.sliding_window"},
}
_OTHER_KEYS = {
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.causal", "attention.layer_norm_rms_epsilon"),
    *("expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear"),
    *("rope.scaling.type", "rope.scaling.factor", *_YARN),
    # These change nothing.
    *("vocab_size", "tensor_data_layout", "expert_shared_feed_forward_length"),
    "rope.scaling.finetuned",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _section(metadata: Settings, prefix: str) -> Settings:
    values = {
        key.removeprefix(f"{prefix}."): value
        for key, value in metadata.values.items()
        if key.startswith(f"{prefix}.")
    }
    return Settings(f"{metadata.origin}: {prefix}", values)


def model_config(
    metadata: Settings, tensors: Container[str], vocab_size: int, rope_factors: list[float] | None
) -> Settings:
    architecture = metadata.choice("general.architecture", (*_MODEL_TYPES,))
    given = _section(metadata, architecture)
    config: dict[str, Any] = {name: given.count(key) for key, name in _SIZES.items()}
    num_heads = config["num_attention_heads"]
    head_dim = given.count("attention.key_length", config["hidden_size"] // num_heads)
    config |= {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": vocab_size,
        "num_key_value_heads": given.count("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(given, head_dim, rope_factors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    if architecture.startswith("granite"):
        given.require(**{"rope.scaling.finetuned": True})  # To Granite, false means no rope.
        config["attention_multiplier"] = head_dim**-0.5
        config |= {
            name: given.number(key) for key, name in _GRANITE_MULTIPLIERS.items() if given.has(key)
        }
    if architecture.endswith("moe") or given.count("expert_count", 0, minimum=0):
        config |= {
            "model_type": "mixtral" if architecture == "llama" else config["model_type"],
            "num_local_experts": given.count("expert_count"),
            "num_experts_per_tok": given.count("expert_used_count"),
            "norm_topk_prob": True,
        }
    if architecture == "qwen3moe":
        config["moe_intermediate_size"] = given.count("expert_feed_forward_length")
    elif architecture == "gemma3":
        config |= _gemma3(given, config)
    elif architecture == "gpt-oss":
        config |= _gpt_oss(given, config)

    given.require(**{"attention.value_length": head_dim, "attention.causal": True})
    known = _SIZES.keys() | _OTHER_KEYS | _OWN_KEYS.get(architecture, set())
    for key in sorted(given.values.keys() - known):
        raise RunnerError(f"{given.origin}: {key!r:.80} is not implemented")
    return Settings(metadata.origin, config)


def _gemma3(given: Settings, config: dict[str, Any]) -> dict[str, Any]:
    # A file does not have the scale of the scores. Only the model of 62 layers has an unusual one.
    is_27b = config["num_hidden_layers"] == 62
    hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": hidden_per_head if is_27b else config["head_dim"],
        "sliding_window": given.count("attention.sliding_window", 0, minimum=0) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "rope_local_base_freq": given.number("rope.freq_base_swa", 10000),
        "norm_weight_bias": 0,
    }


def _gpt_oss(given: Settings, config: dict[str, Any]) -> dict[str, Any]:
    rope = config["rope_parameters"]
    return {
        "intermediate_size": given.count("expert_feed_forward_length"),
        "sliding_window": given.count("attention.sliding_window"),
        # The first files left out that the model's YaRN does not truncate.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
        "separate_gate_and_up": True,
    }


def _rope(given: Settings, head_dim: int, factors: list[float] | None) -> dict[str, Any]:
    given.require(**{"rope.dimension_count": head_dim})
    slower = 1.0
    kind = given.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if kind != "none":
        key = "rope.scaling.factor" if given.has("rope.scaling.factor") else "rope.scale_linear"
        slower = given.number(key, 1, zero=True) or 1
    rope = {"rope_theta": given.number("rope.freq_base", 10000)}
    if kind == "yarn":
        if factors is not None:
            raise given.error("rope.scaling.type", "none or linear, since the file has rope_freqs")
        yarn = {name: given.values[key] for key, name in _YARN.items() if given.has(key)}
        return rope | yarn | {"rope_type": "yarn", "factor": slower}
    if factors is None:
        return rope | {"rope_type": "linear", "factor": slower}
    return rope | {"rope_type": "by_pair", "factors": [slower * factor for factor in factors]}


def generation_config(metadata: Settings) -> GenerationConfig:
    """The vocabulary has the end tokens."""
    given = _section(metadata, "general.sampling")
    advice = {name: given.values[key] for key, name in _SAMPLING.items() if given.has(key)}
    return GenerationConfig(
        advice=Settings(given.origin, advice | {"do_sample": given.has("temp")})
    )
