"""Gemma 3, gpt-oss, DeepSeek-V3 and Qwen3.5: their settings, published layouts and ranks."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from infini.ops.runner.checkpoint import PRESETS, Checkpoint, RandomWeights, Sampling
from infini.ops.runner.devices import NumpyArrays, Ranks, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.models import build_model, load_weights
from tests.runner import quantized_checkpoints as q
from tests.runner.support import edit, edit_weights
from tests.runner.test_experts import (
    BLOCKS,
    FP8_BLOCKS,
    as_transformers_holds_them,
    banks_of,
    with_a_module_for_each_matrix,
)
from tests.runner.test_quantized import (
    GPTQ,
    assert_loads,
    assert_logits,
    formats_of,
    run,
    run_on_two_ranks,
)
from tests.support.tiny_models import (
    OTHER_FAMILIES,
    ROUNDED_FORMATS,
    YARN,
    rounded,
    save,
    tiny_model,
)

MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
VISION = {
    "gemma3": {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    },
    "qwen3_5": {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4},
}


def assert_runs_as(reference, folder):
    assert_logits(reference, run(folder, Ranks()))


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_two_ranks(family, tmp_path):
    as_transformers_holds_them(reference := tiny_model(family, tie_word_embeddings=False), tmp_path)
    assert_logits(reference, run_on_two_ranks(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "words"),
    [
        ("deepseek_v3", {}, 7, "7 ranks cannot share 6 heads"),
        ("qwen3_5", {"linear_num_key_heads": 1}, 2, "1 key heads of the delta rule"),
    ],
)
def test_too_many_ranks(family, settings, ranks, words, tmp_path):
    tiny_model(family, **settings).config.save_pretrained(tmp_path)
    with pytest.raises(RunnerError, match=words):
        build_model(Checkpoint(str(tmp_path)), Ranks("cpu", 0, ranks))


@pytest.mark.parametrize(
    ("family", "choice"),
    list(zip(OTHER_FAMILIES, ["int4", "int8", "q4_0", "int4", "fp8"], strict=True)),
)
def test_quantize(family, choice, device, tmp_path):
    model, format = tiny_model(family, intermediate_size=96), ROUNDED_FORMATS[choice]
    result = run(save(model, tmp_path), Ranks(choose_device(str(device))), choice)
    assert set(formats_of(result[0])) == {format}
    assert_logits(rounded(model, format), result)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {"attention_bias": True, "hidden_activation": "gelu", "sliding_window": 3}),
        ("gpt_oss", {"attention_bias": False, "layer_types": ["sliding_attention"] * 2}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"attention_bias": True, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 1.0}, "linear_num_key_heads": 6}),
    ],
    ids=str,
)
def test_settings(family, settings, tmp_path):
    reference = tiny_model(family, **settings)
    assert_runs_as(reference, save(reference, tmp_path))


@pytest.mark.parametrize(
    ("family", "settings", "banks"),
    [
        ("qwen3_5_moe", {}, [[*range(6)]]),
        ("qwen3_5_moe", {"shared_expert_intermediate_size": 40}, [[*range(5)], [5]]),
        ("deepseek_v3", {"n_shared_experts": 2}, [[*range(12)], [12]]),
    ],
    ids=str,
)
def test_a_shared_expert_joins_the_others_if_it_is_as_wide(family, settings, banks, tmp_path):
    with_a_module_for_each_matrix(reference := tiny_model(family, **settings), tmp_path)
    result = run(tmp_path, Ranks())
    assert_logits(reference, result)
    assert banks_of(result[0])[-1] == banks


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"sliding_window_pattern": 2, "sliding_window": 3}),
        (
            "gemma3",
            {"sliding_window_pattern": 2, "rope_theta": 500, "rope_local_base_freq": 20}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gpt_oss", {"sliding_window": 3, "swiglu_limit": 7.0, "experts_per_token": 2}),
        ("deepseek_v3", {"rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}}),
        ("qwen3_5", {"full_attention_interval": 2, "attn_output_gate": True}),
    ],
    ids=str,
)
def test_keys_as_published_or_left_out(family, changes, tmp_path):
    optional = ["rope_parameters", "rms_norm_eps", "layer_types", "partial_rotary_factor"]
    optional += ["hidden_activation", "query_pre_attn_scalar", "tie_word_embeddings"]
    optional += ["attention_bias", "rope_interleave", "norm_topk_prob", "routed_scaling_factor"]
    edit(save(tiny_model(family), tmp_path) / "config.json", remove=optional, **changes)
    assert_runs_as(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_swiglu_limit(tmp_path):
    reference = tiny_model("gpt_oss", swiglu_limit=2.0)
    for layer in reference.model.layers:
        layer.mlp.experts.limit = 2.0  # transformers reads the key only for MXFP4 weights.
    assert_runs_as(reference, save(reference, tmp_path))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma3", "rope_parameters", {"factor": 8.0}),
        ("gpt_oss", "swiglu_limit", -1),
        ("gpt_oss", "partial_rotary_factor", 0.5),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "n_group", 256),
        ("deepseek_v3", "topk_group", 9),
        ("deepseek_v3", "kv_lora_rank", 513),
        ("deepseek_v3", "qk_rope_head_dim", 63),
        ("deepseek_v3", "num_key_value_heads", 8),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "partial_rotary_factor", 0.02),
        ("qwen3_5", "partial_rotary_factor", 2),
        ("qwen3_5", "linear_conv_kernel_dim", 9),
        ("qwen3_5", "linear_key_head_dim", 512),
        ("qwen3_5", "linear_num_key_heads", 5),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 32),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
    ],
    ids=lambda value: str(value)[:28],
)
def test_refused_settings(family, key, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, key: value}))
    with pytest.raises(RunnerError, match=f"config.json: {key}"):
        build_model(Checkpoint(str(tmp_path)), Ranks())


@pytest.mark.parametrize(
    ("family", "unused", "unknown"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight", "mtp_fc.weight"),
    ],
)
def test_prediction_layers_are_passed_over(family, unused, unknown, tmp_path):
    save(reference := tiny_model(family), tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({unused: torch.ones(2)}))
    assert_runs_as(reference, tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({unknown: torch.ones(2)}))
    with pytest.raises(RunnerError, match=f"holds {unknown}"):
        run(tmp_path, Ranks())


def with_vision(family, **settings):
    """The whole model around a tiny language model, and that one."""
    text = tiny_model(family, eos_token_id=5, **settings)
    vision = VISION[family.removesuffix("_moe")] | {"hidden_size": 8, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=vision, eos_token_id=[6, 7]
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    return whole, text


@pytest.mark.parametrize("original_names", [True, False], ids=["published", "modules"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_a_model_that_sees_images(family, original_names, tmp_path):
    whole, text = with_vision(family)
    save(whole, tmp_path, save_original_format=original_names)
    names = load_file(tmp_path / "model.safetensors")
    is_around = family == "gemma3" and original_names
    assert (
        "language_model.model." if is_around else "model.language_model."
    ) + "norm.weight" in names
    assert any("vis" in name for name in names)
    assert Checkpoint(str(tmp_path)).generation.end_tokens == {5, 6, 7}
    assert_runs_as(text, tmp_path)


def quantize_modules(folder, reference, config, encoder_of, prefix="model."):
    """Writes a module for each matrix, with `prefix` in place of `model.`, and leaves the values of
    the quantized ones in `reference`."""
    torch.manual_seed(0)
    tensors = {}
    for name, weight in reference.state_dict().items():
        modules = {name: weight}
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, _, stack = name.rpartition(".")
            kinds = stack.split("_")[:-1]
            modules = {
                f"{experts}.{expert}.{kind}_proj.weight": part
                for expert, matrix in enumerate(weight)
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True)
            }
        for key, matrix in modules.items():
            key = key.replace("model.", prefix)
            if "_proj" in key and (encode := encoder_of(key)):
                stored, value = encode(*matrix.shape)
                matrix.copy_(value)
                tensors |= {key.replace("weight", x): stored[x].contiguous() for x in stored}
            else:
                tensors[key] = matrix.clone()
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=config)


def test_deepseek_in_blocks_of_fp8(device, tmp_path):
    sizes = {"q_lora_rank": 160, "kv_lora_rank": 144, "v_head_dim": 128, "n_routed_experts": 8}
    reference = tiny_model("deepseek_v3", **sizes)
    quantize_modules(save(reference, tmp_path), reference, FP8_BLOCKS, q.all_but(BLOCKS))
    model = assert_loads(reference, tmp_path, device, "fp8_g128")
    assert banks_of(model) == [[[*range(9)]]]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_in_blocks_of_fp8(family, device, tmp_path):
    whole, reference = with_vision(family, head_dim=128)
    modules = ["linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate"]
    skipped = [f"model.language_model.layers.{i}.{each}" for i in range(3) for each in modules]
    config = FP8_BLOCKS | {"modules_to_not_convert": ["lm_head", *skipped]}
    encoder_of = q.all_but(BLOCKS, "in_proj_a", "in_proj_b")
    quantize_modules(save(whole, tmp_path), reference, config, encoder_of, "model.language_model.")
    assert_loads(reference, tmp_path, device, "fp8_g128")


def test_a_quantization_config_with_gemmas_published_names(tmp_path):
    whole, reference = with_vision("gemma3", intermediate_size=128)
    config = GPTQ | {"group_size": 32, "block_name_to_quantize": "language_model.model.layers"}
    encoder_of = q.all_but(q.integers("gptq", 4, 32))
    quantize_modules(save(whole, tmp_path), reference, config, encoder_of, "language_model.model.")
    edit_weights(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    assert_loads(reference, tmp_path, "cpu", "int4_g32_f16_zp")


def test_gpt_oss_in_mxfp4(device, tmp_path):
    tensors = (reference := tiny_model("gpt_oss")).state_dict()
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = (stack := tensors.pop(name)).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, (experts, n, k // 32), dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, save(reference, tmp_path) / "model.safetensors")
    edit(tmp_path / "config.json", quantization_config=MXFP4)
    assert_loads(reference, tmp_path, device, "mxfp4")


@pytest.mark.parametrize(
    ("preset", "formats"), [("gpt-oss-20b", {"mxfp4"}), ("qwen3.5-35b-a3b", set())]
)
def test_presets(preset, formats, tmp_path):
    smaller = {"num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64}
    smaller |= {"intermediate_size": 64, "moe_intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[preset] | smaller))
    model = load_weights(RandomWeights(str(tmp_path)), arrays := NumpyArrays(), Ranks())
    engine = Engine(model, arrays, Ranks(), [[1, 2, 3]], 4, Sampling())
    assert len(list(engine.generate())) == 4
    assert set(formats_of(model)) == formats
    first, second, *_ = model.blocks[1][1].weights.banks[0].down.array
    assert not np.array_equal(first, second)
