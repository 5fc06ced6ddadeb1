"""Layers of experts: alone in every form, and in whole models."""

import dataclasses
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.plugin import engine, expert_layers
from tests.plugin.engine import ON_GPU, two_ranks
from tests.plugin.expert_layers import Case
from tests.plugin.quantized_checkpoints import AWQ, FP8, GPTQ, compressed
from tests.runner import quantized_checkpoints as q
from tests.runner.support import edit

pytestmark = pytest.mark.slow

FP8_TENSORS = FP8 | {"activation_scheme": "static"}
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}
SCALES = "bf16" if ON_GPU else "f16"
SCALE_DTYPE = torch.bfloat16 if ON_GPU else torch.float16


def compressed_fp8(strategy, tokens="token", **weights):
    inputs = tokens and {"type": "float", "num_bits": 8, "strategy": tokens, "dynamic": True}
    if tokens == "group":
        inputs["group_size"] = 128
    weights |= {"type": "float", "num_bits": 8, "strategy": strategy}
    return compressed("float-quantized", weights, inputs)


def compressed_integers(bits, group, **weights):
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return compressed("pack-quantized", weights | {"type": "int", "num_bits": bits})


def integers(layout, bits, group, **options):
    options = {"symmetric": layout != "awq", "dtype": SCALE_DTYPE} | options
    return q.integers(layout, bits, group, **options)


def plain_with_zero_points(n, k):
    """GPTQ's second version has the same words, transposed."""
    stored, value = integers("gptq_v2", 4, 32, symmetric=False)(n, k)
    names = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}
    return {new: stored[old].T for old, new in names.items()}, value


def forms():
    """Each form of weights, and how the report names it."""
    by_row, by_block = q.fp8("weight_scale", (1, 4096)), q.fp8("weight_scale", (128, 128))
    fp8 = {
        "fp8 tensors": (Case(FP8_TENSORS, q.fp8("weight_scale")), "fp8"),
        "fp8 blocks": (Case(FP8_BLOCKS, q.fp8("weight_scale_inv", (128, 128))), "fp8_g128"),
        "compressed fp8 channels": (Case(compressed_fp8("channel"), by_row), "fp8"),
        "compressed fp8 blocks": (
            Case(compressed_fp8("block", "group", block_structure=[128, 128]), by_block),
            "fp8_g128",
        ),
    }
    w8a8 = {
        f"{name}, w8a8": (dataclasses.replace(case, fp8_products=True), "fp8 with fp8 activations")
        for name, (case, _) in fp8.items()
    }
    eight_bits = {"dynamic": {"+:.*experts": {"bits": 8, "group_size": -1}}}
    others = {
        "floats": (Case(), "unquantized"),
        "fp8 weights only": (Case(compressed_fp8("channel", None), by_row), "fp8"),
        "gptq": (Case(GPTQ, integers("gptq", 4, 128)), f"int4_g128_{SCALES}"),
        "gptq overridden": (Case(GPTQ | eight_bits, integers("gptq", 8, -1)), f"int8_g0_{SCALES}"),
        "gptq act-order": (
            Case(GPTQ | {"desc_act": True}, integers("gptq", 4, 128, act_order="shared")),
            f"int4_g128_{SCALES}_perm",
        ),
        "awq": (Case(AWQ, integers("awq", 4, 64)), f"int4_g64_{SCALES}_zp"),
        "compressed int8": (
            Case(compressed_integers(8, -1), integers("plain", 8, -1)),
            f"int8_g0_{SCALES}",
        ),
        "compressed zero points": (
            Case(compressed_integers(4, 32, symmetric=False), plain_with_zero_points),
            f"int4_g32_{SCALES}_zp",
        ),
        "compressed act-order": (
            Case(
                compressed_integers(4, 64, actorder="group"),
                integers("plain", 4, 64, act_order="shared"),
            ),
            f"int4_g64_{SCALES}_perm",
        ),
    }
    return fp8 | w8a8 | others


def variations():
    sigmoid, scaled = {"scoring_func": "sigmoid"}, {"routed_scaling_factor": 2.5}
    groups = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    one_group = groups | {"num_expert_group": 1, "topk_group": 1}
    late_scale = scaled | {"apply_routed_scale_to_output": True}
    clamps = {"swiglu_limit": 1.0, "swiglu_alpha": 1.7, "swiglu_beta": 0.5}
    return {
        "not renormalized": Case(options={"renormalize": False}),
        "sigmoid": Case(options=sigmoid),
        "biased sigmoid": Case(options=sigmoid | scaled, has_score_bias=True),
        "biased softmax": Case(options=scaled, has_score_bias=True),
        "groups of sigmoids": Case(options=groups | sigmoid | scaled, has_score_bias=True),
        "groups of a softmax": Case(options=groups, has_score_bias=True),
        "one group": Case(options=one_group | scaled),
        "shared": Case(options=groups | sigmoid | late_scale, has_score_bias=True, has_shared=True),
        "gelu": Case(options={"activation": "gelu_pytorch_tanh"}),
        "limit": Case(options={"swiglu_limit": 1.0}),
        "clamps": Case(options={"activation": "swigluoai_uninterleave"} | clamps),
        "skipped by fp8": Case(FP8_BLOCKS | {"ignored_layers": ["mlp.experts.0.up_proj"]}),
        "skipped by gptq": Case(GPTQ | {"dynamic": {"-:.*experts": {}}}),
        "skipped by awq": Case(AWQ | {"modules_to_not_convert": ["experts"]}),
        "ignored": Case(compressed_integers(4, 32) | {"ignore": ["re:.*experts.*"]}),
        "one token": Case(tokens=1),
        # On a GPU, these take their scratch memory from PyTorch.
        "many tokens": Case(tokens=12000 if ON_GPU else 300),
    }


def layers():
    """Each case, and how the report names its experts."""
    table = {name: (case, "unquantized") for name, case in variations().items()}
    for name, (case, form) in forms().items():
        table[name] = case, form
        table[f"{name}, five ranks"] = (
            dataclasses.replace(case, ranks=5, parallel_experts=True),
            form,
        )
        if "act-order" not in name:
            table[f"{name}, two ranks"] = dataclasses.replace(case, ranks=2), form
    return table


def layer_cases():
    return {name: case for name, (case, _) in layers().items()}


def test_layers():
    results = engine.submit(expert_layers.run, layer_cases).result()
    wrong = {}
    for name, (case, form) in layers().items():
        error, report = results[name]
        # Each of the two products rounds its input to fp8's three bits.
        tolerance = 0.1 if case.fp8_products else 0.02 if ON_GPU else 1e-5
        is_ours = report == f"infiniops runs: experts ({form}), routing. vLLM runs: all else."
        if isinstance(error, str) or not error < tolerance or not is_ours:
            wrong[name] = error, report
    assert not wrong, json.dumps(wrong, indent=1)


def lacking():
    """By the reason that is given."""
    int8 = {"type": "int", "num_bits": 8}
    w8a8 = compressed("int-quantized", int8, int8 | {"strategy": "token", "dynamic": True})
    return {
        "moe_backend=triton was asked for": Case(backend="triton"),
        "their activation is swiglustep": Case(options={"activation": "swiglustep"}),
        "the router weighs their input": Case(options={"apply_router_weight_on_input": True}),
        "act-order scatters its groups": Case(GPTQ | {"desc_act": True}, ranks=2),
        "a multiple of 128 inputs, got 64": Case(GPTQ, ranks=4),
        "whole blocks of 128, got 64": Case(FP8_BLOCKS, ranks=4),
        "must be [128, 128], got [64, 64]": Case(FP8_BLOCKS | {"weight_block_size": [64, 64]}),
        "int-quantized with quantized activations": Case(w8a8),
    }


def vllms_own():
    return {"triton": Case(backend="triton")}


@pytest.mark.skipif(not ON_GPU, reason="vLLM has no kernels for the CPU")
def test_what_we_lack_stays_vllms():
    error, report = engine.submit(expert_layers.run, vllms_own).result()["triton"]
    assert "vLLM runs: experts (moe_backend=triton was asked for)" in report
    assert not isinstance(error, str), error
    assert error < 0.02


@pytest.mark.skipif(ON_GPU, reason="there they stay vLLM's")
def test_the_cpu_says_what_it_lacks():
    for reason, (outcome, _) in engine.submit(expert_layers.run, lacking).result().items():
        assert outcome.startswith("UnsupportedError: infiniops cannot run these experts on the CPU")
        assert reason in outcome


# In bf16 a token's last choice may differ between engines. So that choice gets next to no weight.
EXPERTS = {"num_experts_per_tok": 8, "norm_topk_prob": True, "moe_intermediate_size": 128}
QWEN3 = EXPERTS | {"num_experts": 16}
# Random codes make some experts so loud that even this weight shows. Then tokens choose all.
QUANTIZED_QWEN3 = EXPERTS | {"num_experts": 8}
GPT_OSS = {
    "num_local_experts": 8 if ON_GPU else 16,
    "num_experts_per_tok": 8,
    "intermediate_size": 288,  # Two ranks get five blocks of MXFP4 and four.
    "sliding_window": 32,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 4.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 128,
    },
}
GLM4 = EXPERTS | {
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 0,
}


def save(folder, family, config, quantization=None, encode=None):
    """`encode(name, weight)` gives the tensors that stand for an expert's, and changes `weight`."""
    engine.save(folder, family, **config)
    path = folder / "model.safetensors"
    floats, stored = {name: each.clone() for name, each in load_file(path).items()}, {}
    for name, weight in floats.items():
        if name.endswith("mlp.gate.weight") and len(weight) > config["num_experts_per_tok"]:
            weight *= 2
        elif name.endswith("e_score_correction_bias"):
            # Sigmoids weigh the last choice like the first, so on a GPU the bias alone chooses.
            weight.copy_(2 * torch.arange(len(weight)) if ON_GPU else torch.randn_like(weight) / 5)
        elif name.endswith("_proj_bias"):
            weight.copy_(torch.randn_like(weight).bfloat16() * (4 if "gate" in name else 0.25))
        is_quantized = encode and ".experts." in name and not name.endswith("bias")
        stored |= encode(name, weight) if is_quantized else {name: weight}
    save_file(floats, path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    path.unlink()  # The model maps the file.
    save_file({name: each.contiguous() for name, each in stored.items()}, path)
    if quantization:
        edit(folder / "config.json", quantization_config=quantization)
    return model


def modules_of(encoder):
    def encode(name, weight):
        stored, weight[:] = encoder(*weight.shape)
        return {name.removesuffix("weight") + key: each for key, each in stored.items()}

    return encode


def mxfp4(name, stack):
    experts, k, n = stack.shape
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 122, (experts, n, k // 32), dtype=torch.uint8)
    stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def compare(folder, model, form, **options):
    ours = engine.our_parts(engine.compare(folder, model, **options).report)
    assert all(part in ours for part in ("attention", f"experts ({form})", "routing"))


# What compilation does to a layer is the same for any weights, and on the CPU it takes long.
QUICK = {"enforce_eager": not ON_GPU}
# vLLM loads some methods in no wider dtype.
IN_BF16 = {"dtype": "bfloat16", "tolerance": 0.05}


def test_qwen3(tmp_path):
    compare(tmp_path, save(tmp_path, "qwen3_moe", QWEN3), "unquantized")


def save_in_int4(folder):
    config = compressed_integers(4, 128) | {"ignore": ["lm_head", "re:.*(self_attn.*|gate)$"]}
    return save(folder, "qwen3_moe", QUANTIZED_QWEN3, config, modules_of(integers("plain", 4, 128)))


def test_qwen3_in_int4(tmp_path):
    compare(tmp_path, save_in_int4(tmp_path), f"int4_g128_{SCALES}", **QUICK)


def answer_after_a_reload(folder):
    llm = engine.start(folder, load_format="dummy", **QUICK)
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.collective_rpc("reload_weights")
    return engine.Run(engine.generate(llm, engine.ROUNDS[0]), report="")


def test_weights_loaded_over_dummy_ones(tmp_path):
    model = save_in_int4(tmp_path)
    engine.assert_like_transformers(engine.submit(answer_after_a_reload, tmp_path).result(), model)


def test_qwen3_in_fp8(tmp_path):
    modules = ["mlp.gate", *(f"self_attn.{name}_proj" for name in "qkvo")]
    skipped = [f"model.layers.{layer}.{module}" for layer in range(2) for module in modules]
    encode = modules_of(q.fp8("weight_scale_inv", (128, 128)))
    config = FP8_BLOCKS | {"ignored_layers": skipped}
    model = save(tmp_path, "qwen3_moe", QUANTIZED_QWEN3, config, encode)
    if ON_GPU and torch.cuda.get_device_capability() == (9, 0):
        # Rounding the activations alone moves these logits by about 0.1.
        compare(tmp_path, model, "fp8 with fp8 activations", tolerance=0.25)
    else:
        compare(tmp_path, model, "fp8_g128", **IN_BF16, **QUICK)


def test_gpt_oss(tmp_path):
    compare(tmp_path, save(tmp_path, "gpt_oss", GPT_OSS), "unquantized", **QUICK)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_ranks)])
def test_gpt_oss_in_mxfp4(tmp_path, ranks):
    model = save(tmp_path, "gpt_oss", GPT_OSS | {"num_local_experts": 8}, MXFP4, mxfp4)
    compare(tmp_path, model, "mxfp4", tensor_parallel_size=ranks, **IN_BF16, **QUICK)


def test_a_shared_expert_and_groups(tmp_path):
    compare(tmp_path, save(tmp_path, "glm4_moe", GLM4), "unquantized")


def test_a_shared_expert_with_a_gate(tmp_path):
    model = save(tmp_path, "qwen2_moe", QWEN3 | {"shared_expert_intermediate_size": 192})
    compare(tmp_path, model, "unquantized", **QUICK)


@two_ranks
def test_parallel_experts(tmp_path):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    compare(tmp_path, save(tmp_path, "glm4_moe", GLM4), "unquantized", **options, **QUICK)
