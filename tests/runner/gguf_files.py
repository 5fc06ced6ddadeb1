"""Writes tiny models as GGUF files, under the names that the `gguf` package gives their tensors."""

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.tiny_models import CHAT_TEMPLATE, tiny_model

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "head_dim": 128,
}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
K_SCALES = {"Q4_K": {0: 5e-4, 2: 4e-3}, "Q5_K": {0: 2e-4, 2: 3e-3}, "Q6_K": {208: 1e-4}}
K_SCALES |= {"IQ4_XS": {0: 1e-4}, "Q2_K": {}}
TOKENS = [*sorted(ByteLevel.alphabet()), "<s>", "</s>", "Ġa", "12", "123", "1234", "<think>"]
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1, 1, 1, 1, 4],
    "tokenizer.ggml.merges": ["Ġ a", "1 2", "123 4"],
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


def _settings(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings |= {f"rope.scaling.{key}": rope.get(name) for name, key in YARN_KEYS.items()}
    if config.model_type in ("gemma3_text", "gpt_oss"):
        settings["attention.sliding_window"] = config.sliding_window
    if local_rope := config.rope_parameters.get("sliding_attention"):
        settings["rope.freq_base_swa"] = local_rope["rope_theta"]
    if hasattr(config, "num_experts_per_tok"):
        settings["expert_count"] = config.num_local_experts
        settings["expert_used_count"] = config.num_experts_per_tok
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    return settings | {
        key: getattr(config, name) for key, name in MULTIPLIERS.items() if hasattr(config, name)
    }


def _weights(model, architecture):
    """Views of the parameters, by GGUF's names."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, layer = parameter.detach().numpy(), ".".join(["blk", *name.split(".")[2:3]])
        if architecture == "gpt-oss" and ".experts." in name:
            kind, stack = (
                ("bias", weight) if weight.ndim == 2 else ("weight", weight.swapaxes(1, 2))
            )
            parts = (
                {"down": stack} if "down" in name else {"gate": stack[:, ::2], "up": stack[:, 1::2]}
            )
            yield from ((f"{layer}.ffn_{x}_exps.{kind}", part) for x, part in parts.items())
        elif name.endswith("sinks"):
            yield names.get_name(f"{name}.weight", try_suffixes=[".weight"]), weight
        elif architecture == "gemma3" and name.endswith("norm.weight"):
            yield names.get_name(name, try_suffixes=[".weight"]), weight + 1
        elif name.endswith("experts.gate_up_proj"):
            for part, stack in zip(("gate", "up"), np.split(weight, 2, 1), strict=True):
                yield f"{layer}.ffn_{part}_exps.weight", stack
        elif name.endswith("experts.down_proj"):
            yield f"{layer}.ffn_down_exps.weight", weight
        elif name.endswith((".gate.weight", ".router.weight")):
            yield f"{layer}.ffn_gate_inp.weight", weight
        else:
            yield names.get_name(name, try_suffixes=[".weight", ".bias"]), weight


def _encode(weight, type_name):
    """The stored array. `weight` becomes what the package decodes from it."""
    kind = gguf.GGMLQuantizationType[type_name]
    try:
        stored = gguf.quantize(np.ascontiguousarray(weight), kind)
    except NotImplementedError:  # Random blocks, with scales that keep the weights small.
        size = gguf.GGML_QUANT_SIZES[kind][1]
        blocks = torch.randint(256, (weight.size // 256, size), dtype=torch.uint8).numpy()
        for offset, scale in K_SCALES[type_name].items():
            blocks[:, offset : offset + 2] = np.float16([scale]).view(np.uint8)
        stored = blocks.reshape(*weight.shape[:-1], -1)
    weight[...] = gguf.dequantize(stored, kind)
    return stored, kind


def contents(family, type_of=lambda name: "F32", **overrides):
    """A model, and the metadata and tensors of a file with exactly its weights."""
    model = tiny_model(family, **SHAPE | overrides)
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    metadata = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    tensors = {}
    torch.manual_seed(0)
    for name, weight in _weights(model, architecture):
        is_matrix = weight.ndim > 1 and "gate_inp" not in name and not name.endswith("bias")
        stored, kind = _encode(weight, type_of(name) if is_matrix else "F32")
        if ("attn_q." in name or "attn_k." in name) and architecture.startswith(
            ("llama", "granite")
        ):
            half = config.head_dim // 2
            order = [side * half + pair for pair in range(half) for side in range(2)]
            stored = stored[
                [head + row for head in range(0, len(stored), 2 * half) for row in order]
            ]
        tensors[name] = np.array(stored, order="C"), kind
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -np.arange(0, 1, 2 / config.head_dim)
        factors = plain / model.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = factors.astype(np.float32), gguf.GGMLQuantizationType.F32
    return model, {"general.architecture": architecture} | metadata | VOCABULARY, tensors


def write(path, metadata, tensors, **options):
    """Keys whose value is `None` are left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
