"""Every causal language model of `transformers` that can be built tiny keeps its logits."""

import collections
import itertools

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from infini.ops import _core
from infini.ops.transformers import accelerate
from tests.support.tiny_models import random_prompt

LAYERS, VOCABULARY, MOST_ELEMENTS = 4, 300, 20_000_000
DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers", "num_encoder_layers"),
)
# The names that configs have for each size.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "embedding_dim lru_width attention_hidden_size out_hidden_size input_embedding_size "
    "output_embedding_size hidden_size_global",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "o_lora_rank",
    16: "head_dim d_head kv_channels global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input "
    "attention_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim "
    "sliding_window state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "num_key_value_heads linear_num_value_heads linear_num_key_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts n_group",
    1: "topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
SIZE_OF |= dict.fromkeys(DEPTHS, LAYERS)
# What the sizes above leave inconsistent.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_FEW_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blenderbot": {"num_hidden_layers": LAYERS},
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "patch_in_forward": False,
        "num_hidden_layers": LAYERS,
    },
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": _FEW_EXPERTS,
    "dots1": _FEW_EXPERTS,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "max_position_embeddings": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 3},
    "jamba": {"attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 32},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}
# Their steps need inputs that only `generate` makes.
PROMPT_ONLY = ("cpmant", "git")
IDS = torch.tensor([random_prompt(12, seed) for seed in range(2)])


def shrunk(settings):
    layers = {settings.get(name) for name in DEPTHS}
    small = {}
    for name, value in settings.items():
        if name in SIZE_OF and type(value) is int:
            value = SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            value = min(value, VOCABULARY - 1)
        elif name == "per_layer_config":  # It follows from the layers' types.
            continue
        elif name.endswith("config") and isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) in layers:  # One layer of each type, at least.
            types = [each for i, each in enumerate(value) if each not in value[:i]]
            value = list(itertools.islice(itertools.cycle(types), LAYERS))
        small[name] = value
    return small


def tiny(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = shrunk(config_class().to_dict()) | SETTINGS.get(model_type, {})
    config = config_class(
        **settings | {"is_decoder": True} if "is_decoder" in settings else settings
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    elements = sum(x.numel() for x in (*model.parameters(), *model.buffers()))
    if elements > MOST_ELEMENTS:
        raise ValueError(f"{elements} elements")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # The stock initialization leaves biases 0 and norms 1, where dropping either goes unnoticed.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() < 2 else 0.05)
    return model


def logits(model, steps=True):
    """Of a prompt, and of one step on its cache if it returns one."""
    torch.manual_seed(0)
    first = model(IDS[:, :-1], use_cache=True)
    for name in ("past_key_values", "cache_params", "state"):
        if first.get(name) is not None and steps:
            return first.logits, model(IDS[:, -1:], use_cache=True, **{name: first[name]}).logits
    return (first.logits,)


def outcome(model, steps=True):
    """The logits, and the kernels that made them."""
    results = []
    kernels = _core.kernels_run_by(lambda: results.extend(logits(model, steps)))
    return tuple(results), kernels


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_every_causal_language_model():
    unbuilt, wrong, counts = {}, {}, collections.Counter()
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model, steps = tiny(model_type), model_type not in PROMPT_ONLY
            expected = logits(model, steps)
            assert all(each.isfinite().all() for each in expected)
        except Exception as error:
            unbuilt[model_type] = repr(error)[:200]
            continue
        try:
            accelerate(model)
            actual, kernels = outcome(model, steps)
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
            assert kernels, "no kernel of ours ran"
        except Exception as error:
            wrong[model_type] = repr(error)
            continue
        counts.update(built=1, cached=len(actual) > 1)
        counts.update(attention=any("Attention" in name or "Attend" in name for name in kernels))
    print(counts, *(f"{name}: {error}" for name, error in unbuilt.items()), sep="\n")
    assert not wrong
    assert counts["built"] >= 165
    assert counts["cached"] >= 158
    assert counts["attention"] >= 133
