"""Small seeded `transformers` models, one for each feature of the supported families."""

import json
import sys

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from infini.ops import functional

transformers.logging.disable_progress_bar()
# Where FLA is installed, `transformers` would use it: on a GPU alone, and not to fp32's accuracy.
sys.modules.setdefault("fla", None)

BEGIN = 256
_SHAPE = {
    "vocab_size": 263,
    "hidden_size": 192,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1024,
    "bos_token_id": BEGIN,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
# Two ranks share five experts unevenly.
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 64}),
    "llama-tied-linear-rope": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "granite": ("granite", _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _MULTIPLIERS | _EXPERTS | {"num_experts_per_tok": 3}),
    "mixtral": ("mixtral", _EXPERTS | {"sliding_window": 20}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_QWEN3_5 = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_GEMMA3 = {
    "head_dim": 64,
    "query_pre_attn_scalar": 200,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0},
    },
}
_DEEPSEEK = {
    "num_key_value_heads": 6,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
# Each has a mechanism that Llama and its kin lack.
OTHER_FAMILIES = {
    "gemma3": ("gemma3_text", _GEMMA3),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"sliding_window": 20, "rope_parameters": YARN}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED_EXPERT),
}
RUNNER_FAMILIES = FAMILIES | OTHER_FAMILIES
# By the end of a name: the mean and the deviation of the parameters that need others to matter.
_DISTRIBUTIONS = {"sinks": (2, 2), "gate_up_proj_bias": (0, 5), "A_log": (-3, 1), "dt_bias": (0, 1)}
EXPERT_FAMILIES = ["granitemoe", "mixtral", "qwen3_moe"]
# What each value of `quantize` makes of an fp32 model.
ROUNDED_FORMATS = {
    "int4": "int4_g128_bf16_zp",
    "int8": "int8_g128_bf16",
    "fp8": "fp8",
    "q4_0": "q4_0",
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "[{{ message.role }}] {{ message.content }}\n"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tiny_model(family, **overrides):
    model_type, options = RUNNER_FAMILIES[family]
    options = json.loads(json.dumps(_SHAPE | options | overrides))  # transformers edits its input.
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # The stock initialization leaves biases 0 and norms 1, where dropping either goes unnoticed.
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            usual = float("norm" in name), 0.1
            parameter.normal_(*_DISTRIBUTIONS.get(name.split(".")[-1], usual), generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2, generator=generator)
    return model


def rounded(model, format):
    """Rounds every projection that `format` can hold, and leaves it in floats."""
    for name, weight in model.named_parameters():
        if "_proj" not in name or name.endswith(("bias", "kv_b_proj.weight")):
            continue
        is_transposed = model.config.model_type == "gpt_oss" and weight.ndim == 3
        matrix = weight.data.mT if is_transposed else weight.data
        if (k := matrix.shape[-1]) % 32 == 0 or format == "fp8":
            packed = functional.quantize_weight(matrix, format=format)
            matrix.copy_(functional.dequantize(packed, format=format, k=k))
    return model


def save(model, folder, **options):
    """Writes a checkpoint whose tokens are the 256 bytes, `<s>` and `</s>`."""
    model.save_pretrained(folder, **options)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def random_prompt(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
