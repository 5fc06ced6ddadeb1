"""Models with experts: their settings, the layouts of their checkpoints, and their ranks."""

import json
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import transformers
from safetensors.torch import save_file

from infini import ops
from infini.ops.runner.checkpoint import PRESETS, Checkpoint, RandomWeights, Sampling
from infini.ops.runner.devices import NumpyArrays, Ranks, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.models import build_model, load_weights
from tests.runner import quantized_checkpoints as q
from tests.runner.support import edit, edit_weights
from tests.runner.test_quantized import (
    AWQ,
    FP8,
    GPTQ,
    assert_loads,
    assert_logits,
    formats_of,
    run,
    run_on_two_ranks,
)
from tests.runner.test_quantized_command import compressed
from tests.runner.test_shards import CountingArrays
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    ROUNDED_FORMATS,
    random_prompt,
    rounded,
    save,
    tiny_model,
)


def banks_of(model):
    """The experts of each bank of each layer."""
    layers = [block.weights for _, block in model.blocks if hasattr(block, "routing")]
    return [[list(bank.experts) for bank in layer.banks] for layer in layers]


def as_published(model, folder):
    save(model, folder)


def as_transformers_holds_them(model, folder):
    save_file(model.state_dict(), save(model, folder) / "model.safetensors")


def with_a_module_for_each_matrix(model, folder):
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        prefix = name.removesuffix("down_proj")
        stacks = *tensors.pop(f"{prefix}gate_up_proj").chunk(2, 1), tensors.pop(name)
        for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}{i}.{kind}_proj.weight": x.clone() for i, x in enumerate(stack)}
    save_file(tensors, save(model, folder) / "model.safetensors")


@pytest.mark.parametrize(
    "write", [as_published, as_transformers_holds_them, with_a_module_for_each_matrix]
)
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_layouts_on_one_rank_and_two(family, write, tmp_path):
    write(reference := tiny_model(family), tmp_path)
    assert_logits(reference, run(tmp_path, Ranks()))
    result = run_on_two_ranks(tmp_path)
    assert_logits(reference, result)
    assert banks_of(result[0]) == [[[2, 3, 4]]] * 2


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "mlp.experts.4.up_proj.weight"),
        ("qwen3_moe", "mlp.gate.weight"),
        ("mixtral", "block_sparse_moe.experts.0.w2.weight"),
        ("granitemoe", "block_sparse_moe.output_linear.weight"),
        ("granitemoe", "block_sparse_moe.router.layer.weight"),
    ],
)
def test_a_missing_tensor_has_its_published_name(family, name, tmp_path, assert_refused):
    name = f"model.layers.1.{name}"
    edit_weights(save(tiny_model(family), tmp_path), lambda tensors: tensors.pop(name))
    assert_refused(tmp_path, f"lacks {name}")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"num_local_experts": 0}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("qwen3_moe", {"sliding_window": 4, "num_experts_per_tok": 5}),
        ("mixtral", {"sliding_window": 4, "router_jitter_noise": 0.5, "num_experts_per_tok": 1}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_settings(family, settings, tmp_path):
    reference = tiny_model(family, **settings)
    edit(save(reference, tmp_path) / "config.json", **settings)
    assert_logits(reference, run(tmp_path, Ranks()))


@pytest.mark.parametrize("family", [*EXPERT_FAMILIES, "granite"])
def test_keys_that_are_left_out_or_have_another_name(family, tmp_path):
    optional = ["rope_parameters", "rms_norm_eps", "norm_topk_prob", "sliding_window"]
    optional += ["embedding_multiplier", "attention_multiplier", "residual_multiplier"]
    optional += ["logits_scaling", "decoder_sparse_step", "mlp_only_layers", "hidden_act"]
    if family in ("qwen3_moe", "mixtral"):
        optional += ["num_local_experts"]
    edit(save(tiny_model(family), tmp_path) / "config.json", num_experts=5, remove=optional)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_logits(reference, run(tmp_path, Ranks()))


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok.*the 5 experts, got 6"),
        ("mixtral", {"num_local_experts": 5000}, "num_local_experts must be at most 4096"),
        ("mixtral", {"num_local_experts": 4}, r"gate.weight must have shape \[4, 192\]"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers must be a list of integers"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "lacks model.layers.1.mlp.gate_proj.weight"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step.*got 0"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling.*got 0"),
        ("granitemoe", {"sliding_window": 4}, "sliding_window"),
        ("granitemoe", {"intermediate_size": 64}, r"input_linear.weight .* \[5, 128, 192\]"),
    ],
)
def test_refused_settings(family, settings, words, tmp_path):
    edit(save(tiny_model(family), tmp_path) / "config.json", **settings)
    with pytest.raises(RunnerError, match=words):
        run(tmp_path, Ranks())


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_each_rank_reads_only_its_experts(family, tmp_path):
    model = tiny_model(family, num_local_experts=3)
    checkpoint = Checkpoint(str(save(model, tmp_path)))
    routers = 2 * 3 * model.config.hidden_size
    shared = sum(p.numel() for p in model.parameters() if p.ndim >= 2) - routers
    load_weights(checkpoint, arrays := CountingArrays(), Ranks("cpu", 1, 3))
    assert arrays.matrix_elements == shared // 3 + routers

    edit(tmp_path / "config.json", num_local_experts=2, num_experts_per_tok=1)
    with pytest.raises(RunnerError, match="3 ranks cannot share 2 experts"):
        build_model(Checkpoint(str(tmp_path)), Ranks("cpu", 0, 3))


FP8_ROWS = compressed(
    "float-quantized", others={"ignore": ["lm_head"]}, type="float", strategy="channel"
)
W4A16 = compressed(others={"ignore": ["lm_head", "re:.*mlp.gate$"]}, num_bits=4, group_size=32)
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
BLOCKS = q.fp8("weight_scale_inv", (128, 128))


def without_g_idx(encode):
    def encode_the_rest(n, k):
        stored, value = encode(n, k)
        return {key: each for key, each in stored.items() if key != "weight_g_idx"}, value

    return encode_the_rest


# The family, the config, each module's encoder, whether stacks are quantized, and the formats.
CHECKPOINTS = {
    "gptq": ("qwen3_moe", GPTQ, q.all_but(q.integers("gptq")), False, "int4_g128_f16_zp"),
    "awq": (
        "mixtral",
        AWQ | {"modules_to_not_convert": ["gate"]},
        q.all_but(q.integers("awq")),
        False,
        "int4_g128_f16_zp",
    ),
    "compressed-tensors": (
        "qwen3_moe",
        W4A16,
        q.all_but(without_g_idx(q.integers("plain", 4, 32, symmetric=True))),
        False,
        "int4_g32_f16",
    ),
    "fp8-blocks": ("qwen3_moe", FP8_BLOCKS, q.all_but(BLOCKS), False, "fp8_g128"),
    "fp8-tensors": ("mixtral", FP8, q.all_but(q.fp8("weight_scale")), False, "fp8"),
    "fp8-rows-stacked": (
        "granitemoe",
        FP8_ROWS,
        q.all_but(q.fp8("weight_scale", (1, 256))),
        True,
        "fp8",
    ),
    "nvfp4": ("qwen3_moe", {"quant_algo": "NVFP4"}, q.all_but(q.modelopt_nvfp4), False, "nvfp4"),
    "gptq-passes-over-stacks": (
        "granitemoe",
        GPTQ,
        q.all_but(q.integers("gptq")),
        False,
        "int4_g128_f16_zp",
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_quantized_checkpoints(name, device, tmp_path):
    family, config, encoder_of, stacked, formats = CHECKPOINTS[name]
    reference = q.write_experts(tmp_path, family, config, encoder_of, stacked=stacked)
    model = assert_loads(reference, tmp_path, device, formats)
    assert len(formats_of(model)) == (4 if "passes-over" in name else 8)
    assert banks_of(model) == [[[0, 1, 2, 3, 4]]] * 2


def test_fp8_stacks_of_transformers(tmp_path):
    reference = q.write_experts(tmp_path, "granitemoe", FP8_BLOCKS, q.all_but(BLOCKS), stacked=True)

    def rename(tensors):
        for name in list(tensors):
            new = name.replace("input_linear.weight", "experts.gate_up_proj")
            new = new.replace("output_linear.weight", "experts.down_proj")
            tensors[new.replace("router.layer", "router")] = tensors.pop(name)

    edit_weights(tmp_path, rename)
    assert Checkpoint(str(tmp_path)).has(
        "model.layers.0.block_sparse_moe.experts.down_proj_scale_inv"
    )
    assert_loads(reference, tmp_path, "cpu", "fp8_g128")


def test_experts_of_one_layer_in_several_formats(device, tmp_path):
    # An expert that no token reached during calibration keeps its columns in order.
    def encoder_of(name):
        if "lm_head" in name or "0.mlp.experts.3" in name:
            return None
        is_reordered = "experts" in name and "experts.1" not in name
        return q.integers("gptq", 4, 32, act_order="shared" if is_reordered else None)

    config = GPTQ | {"desc_act": True, "group_size": 32, "dynamic": {r"-:.*0\.mlp\.experts\.3": {}}}
    reference = q.write_experts(tmp_path, "qwen3_moe", config, encoder_of)
    model = assert_loads(reference, tmp_path, device, "int4_g32_f16_zp int4_g32_f16_zp_perm")
    assert banks_of(model) == [[[0, 2, 4], [1], [3]], [[0, 2, 3, 4], [1]]]


@pytest.mark.parametrize(
    ("config", "encoder_of"),
    [
        ({"modules_to_not_convert": ["w3"]}, q.all_but(q.integers("gptq"), "w3")),
        ({"desc_act": True}, q.all_but(q.integers("gptq", act_order="own"))),
    ],
    ids=["formats", "orders"],
)
def test_gate_and_up_must_be_alike(config, encoder_of, tmp_path, assert_refused):
    q.write_experts(tmp_path, "mixtral", GPTQ | config, encoder_of)
    assert_refused(tmp_path, "experts.0.w1 and ", "experts.0.w3 must have one format")


@pytest.mark.parametrize(
    ("family", "choice", "width"),
    [("granitemoe", "int4", 96), ("mixtral", "int8", 40), ("qwen3_moe", "fp8", 40)],
)
def test_quantize(family, choice, width, device, tmp_path):
    model = tiny_model(family, intermediate_size=width, moe_intermediate_size=width)
    result = run(save(model, tmp_path), Ranks(choose_device(str(device))), choice)
    format = ROUNDED_FORMATS[choice]
    assert (
        formats_of(result[0]) == [format] * 4 + [format, None if choice == "int8" else format] * 2
    )
    assert_logits(rounded(model, format), result)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_loading_holds_no_second_copy(quantize, tmp_path):
    save(tiny_model("mixtral", num_hidden_layers=8, intermediate_size=256), tmp_path)
    tracemalloc.start()
    try:
        model = load_weights(Checkpoint(str(tmp_path)), NumpyArrays(), Ranks(), None, quantize)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(banks_of(model)) == 8
    assert held < peak < 1.2 * held


def test_random_weights_spread_the_tokens_over_the_experts(tmp_path):
    # The preset's attention decides this, so only what does not matter is made smaller.
    smaller = {"num_hidden_layers": 4, "moe_intermediate_size": 8, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["qwen3-30b-a3b"] | smaller))
    model = load_weights(RandomWeights(str(tmp_path)), arrays := NumpyArrays(), Ranks())
    engine = Engine(model, arrays, Ranks(), [random_prompt(64)], 1, Sampling())
    with mock.patch.object(ops, "fused_experts", wraps=ops.fused_experts) as calls:
        engine.prefill()
    tokens_by_expert = np.bincount(calls.call_args.args[4].ravel(), minlength=128)
    assert np.count_nonzero(tokens_by_expert) > 112
    assert tokens_by_expert.max() < 16


def test_the_cpu_needs_no_pytorch(tmp_path):
    save(tiny_model("granitemoe"), tmp_path)
    flags = ["generate", "--device", "cpu", "--prompt", "a", "--max-tokens", "2"]
    flags += ["--model", str(tmp_path)]
    script = (
        "import sys; sys.modules['torch'] = None; from infini.ops._commands import main; "
        f"sys.exit(any(map(main, {[flags, [*flags, '--quantize', 'int4']]!a})))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
