"""Quantized checkpoints and `--quantize` give the logits of their dequantized weights."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from infini.ops.runner.checkpoint import Checkpoint, Sampling, open_checkpoint
from infini.ops.runner.devices import NumpyArrays, Ranks, arrays_for, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.models import load_weights
from tests.runner import quantized_checkpoints as q
from tests.runner.support import edit, edit_weights
from tests.support.tiny_models import ROUNDED_FORMATS, random_prompt, rounded, save, tiny_model

PROMPT = random_prompt(9)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}


def run(folder, ranks, quantize=None, dtype="float32"):
    """The model, the token that it chose, and the logits before and after that token."""
    arrays = arrays_for(ranks)
    model = load_weights(open_checkpoint(str(folder)), arrays, ranks, dtype, quantize)
    engine = Engine(model, arrays, ranks, [PROMPT], 2, Sampling())
    engine.prefill()
    first = arrays.read(engine.logits)
    engine.decode_step()
    logits = np.concatenate([first, arrays.read(engine.logits)]).astype(np.float32)
    return model, int(logits[0].argmax()), logits


def run_on_two_ranks(folder, quantize=None):
    """Threads stand in for processes, which take seconds to start."""
    barrier, terms = threading.Barrier(2), [None, None]

    @dataclass(frozen=True)
    class ThreadRanks(Ranks):
        needs_torch = True

        def sum(self, array):
            terms[self.rank] = array.clone()
            barrier.wait()
            array[...] = terms[0] + terms[1]
            barrier.wait()

    def work(rank):
        try:
            return run(folder, ThreadRanks("cpu", rank, 2), quantize)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(work, rank) for rank in range(2)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            result = future.result()
    return result


@torch.no_grad()
def assert_logits(reference, result, atol=1e-3):
    _, token, logits = result
    expected = reference(torch.tensor([[*PROMPT, token]])).logits[0, -2:]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=atol)


def formats_of(model):
    return [each.format for each in model.scope.weights.quantized_matrices()]


def assert_loads(reference, folder, device, formats, *, ranks_refuse=None):
    result = run(folder, Ranks(choose_device(str(device))))
    assert_logits(reference, result)
    assert set(formats_of(result[0])) - {None} == set(formats.split())
    if ranks_refuse:
        with pytest.raises(RunnerError, match=ranks_refuse):
            run_on_two_ranks(folder)
    else:
        assert_logits(reference, run_on_two_ranks(folder))
    return result[0]


def gptq_by_rules(name):
    if "layers.1.self_attn.k_proj" in name or "layers.0.mlp.gate_proj" in name:
        return None
    return q.integers("gptq", 8, 32) if "up_proj" in name else q.integers("gptq")


RULES = {r"+:.*up_proj": {"bits": 8, "group_size": 32}, r".*_proj": {"bits": 4}}
RULES |= {r"-:.*\.1\..*k_proj": {}, r"-:model.layers.0.mlp.gate": {}}
IN_BLOCK = [["self_attn.q_proj", "self_attn.v_proj"], ["mlp.down_proj"]]
# The config, each module's encoder, the formats that they make, and why two ranks refuse.
CHECKPOINTS = {
    "gptq": (GPTQ, q.all_but(q.integers("gptq")), "int4_g128_f16_zp", None),
    "gptq-sym": (
        {"quant_method": "gptq", "bits": 4},
        q.all_but(q.integers("gptq", symmetric=True)),
        "int4_g128_f16",
        None,
    ),
    "gptq-sym-in-name-only": (
        GPTQ | {"sym": True},
        q.all_but(q.integers("gptq")),
        "int4_g128_f16_zp",
        None,
    ),
    "gptq_v2-8-bits-rows": (
        GPTQ | {"checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1},
        q.all_but(q.integers("gptq_v2", 8, -1, dtype=torch.bfloat16)),
        "int8_g0_bf16_zp",
        None,
    ),
    "gptq_v2-sym": (
        GPTQ | {"format": "gptq_v2", "sym": True, "group_size": 32},
        q.all_but(q.integers("gptq_v2", 4, 32, symmetric=True)),
        "int4_g32_f16",
        None,
    ),
    "gptq-an-order-for-each-module": (
        GPTQ | {"desc_act": True, "group_size": 64},
        q.all_but(q.integers("gptq", 4, 64, act_order="own")),
        "int4_g64_f16_zp_perm",
        "o_proj has act-order",
    ),
    "gptq-rules-and-head": (
        GPTQ | {"dynamic": RULES, "lm_head": True},
        gptq_by_rules,
        "int4_g128_f16_zp int8_g32_f16_zp",
        None,
    ),
    "gptq-some-modules": (
        GPTQ | {"modules_in_block_to_quantize": IN_BLOCK},
        q.all_but(q.integers("gptq"), "k_proj", "o_proj", "gate_proj", "up_proj"),
        "int4_g128_f16_zp",
        None,
    ),
    "awq": (
        AWQ | {"modules_to_not_convert": ["layers.1.mlp", "v_proj"]},
        q.all_but(q.integers("awq"), "layers.1.mlp", "v_proj"),
        "int4_g128_f16_zp",
        None,
    ),
    "compressed-tensors-act-order": (
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "ignore": ["lm_head"],
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": {"num_bits": 4, "group_size": 64, "actorder": "group"},
                }
            },
        },
        q.all_but(q.integers("plain", 4, 64, symmetric=True, act_order="shared")),
        "int4_g64_f16_perm",
        "o_proj has act-order",
    ),
    "fp8-blocks": (
        FP8 | {"weight_block_size": [128, 128], "modules_to_not_convert": [r".*\.0\.mlp"]},
        q.all_but(q.fp8("weight_scale_inv", (128, 128)), "0.mlp"),
        "fp8_g128",
        "o_proj cannot be cut at 192, inside a block of 128",
    ),
    "fp8-other-blocks-e8m0": (
        FP8 | {"weight_block_size": [64, 256], "modules_to_not_convert": ["o_proj"]},
        q.all_but(q.fp8("weight_scale_inv", (64, 256), torch.float8_e8m0fnu), "o_proj"),
        "fp8_g128",
        None,
    ),
    "fp8-blocks-by-default": (
        FP8 | {"ignored_layers": ["o_proj"]},
        q.all_but(q.fp8("weight_scale_inv", (128, 128), torch.bfloat16), "o_proj"),
        "fp8_g128",
        None,
    ),
    "fp8-tensors": (
        FP8 | {"activation_scheme": "static", "ignored_layers": ["lm_head"]},
        q.all_but(q.fp8("weight_scale")),
        "fp8",
        None,
    ),
    "fp8-tensors-of-transformers": (
        FP8 | {"weight_block_size": None},
        q.all_but(q.fp8("weight_scale_inv")),
        "fp8",
        None,
    ),
    "modelopt-nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.1.mlp*"]},
        q.all_but(q.modelopt_nvfp4, "1.mlp"),
        "nvfp4",
        None,
    ),
    "modelopt-fp8": ({"quant_algo": "FP8"}, q.all_but(q.fp8("weight_scale")), "fp8", None),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_published_layouts(name, device, tmp_path):
    config, encoder_of, formats, ranks_refuse = CHECKPOINTS[name]
    reference = q.write(tmp_path, config, encoder_of)
    assert_loads(reference, tmp_path, device, formats, ranks_refuse=ranks_refuse)


def group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


INT8_INPUTS = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
COMPRESSED = {
    "W4A16": ({"W4A16": ["Linear"]}, "int4_g128_bf16"),
    "W4A16_ASYM": ({"W4A16_ASYM": ["Linear"]}, "int4_g128_bf16_zp"),
    "W8A16-rows": ({"a": group(strategy="channel", symmetric=False)}, "int8_g0_bf16_zp"),
    "W4A16-tensor": ({"a": group(num_bits=4, symmetric=False)}, "int4_g0_bf16_zp"),
    "W8A8": ({"W8A8": ["Linear"]}, "int8_g0_bf16"),
    "W8A8-static": (
        {"a": group(activations=INT8_INPUTS, group_size=64, symmetric=False)},
        "int8_g64_bf16_zp",
    ),
    "FP8": ({"FP8": ["Linear"]}, "fp8"),
    "FP8_DYNAMIC": ({"FP8_DYNAMIC": ["Linear"]}, "fp8"),
    "FP8_BLOCK": ({"FP8_BLOCK": ["Linear"]}, "fp8_g128"),
    "MXFP4": ({"MXFP4A16": ["Linear"]}, "mxfp4"),
    "NVFP4": ({"NVFP4": ["Linear"]}, "nvfp4"),
    "mixed": (
        {
            "a": group(num_bits=4, group_size=32, actorder="weight"),
            "b": group(["re:.*(k|up)_proj"], FP8_INPUTS, type="float", strategy="channel"),
            "c": group(["model.layers.1.mlp.up_proj"], group_size=128),
        },
        "int4_g32_bf16 fp8 int8_g128_bf16",
    ),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_what_compressed_tensors_writes(name, device, tmp_path):
    groups, formats = COMPRESSED[name]
    reference = q.write_compressed(tmp_path, groups, ignore=["lm_head", r"re:.*0\.self_attn\.v"])
    assert_loads(reference, tmp_path, device, formats)


def test_a_quantized_head_and_kv_cache(device, tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    reference = q.write_compressed(tmp_path, {"W8A8": ["Linear"]}, ignore=[], kv_cache_scheme=cache)
    assert Checkpoint(str(tmp_path)).has("model.layers.0.self_attn.k_scale")
    model = assert_loads(reference, tmp_path, device, "int8_g0_bf16")
    assert model.vocabulary.head.weight.matrices[0].format == "int8_g0_bf16"


def test_fp32_scales_of_integers_are_rounded_to_16_bits(tmp_path):
    reference = q.write_compressed(tmp_path, {"W8A16": ["Linear"]}, dtype=torch.float32)
    result = run(tmp_path, Ranks())
    assert set(formats_of(result[0])) == {"int8_g128_f16"}
    assert_logits(reference, result, atol=2**-11 * 32)


def test_the_older_name_of_the_section(tmp_path):
    config, encoder_of, *_ = CHECKPOINTS["compressed-tensors-act-order"]
    reference = q.write(tmp_path, None, encoder_of)
    edit(tmp_path / "config.json", compression_config=config)
    assert_logits(reference, run(tmp_path, Ranks()))


def test_modelopts_own_file(tmp_path):
    reference = q.write(tmp_path, None, q.all_but(q.modelopt_nvfp4, "layers.0.self_attn"))
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    settings["exclude_modules"] = ["lm_head", "model.layers.0.self_attn*"]
    file = {"producer": {"name": "modelopt", "version": "0.29.0"}, "quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(file))
    scale = {"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(2.0)}
    edit_weights(tmp_path, lambda tensors: tensors.update(scale))
    assert_loads(reference, tmp_path, "cpu", "nvfp4")


@pytest.mark.parametrize(("act_order", "products"), [(None, 8), ("shared", 8), ("own", 14)])
def test_projections_are_joined_where_they_can_be(act_order, products, tmp_path):
    q.write(tmp_path, GPTQ, q.all_but(q.integers("gptq", act_order=act_order)))
    assert len(formats_of(run(tmp_path, Ranks())[0])) == products


def test_what_autogptq_adds_or_leaves_out(tmp_path):
    no_biases = {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}
    config = GPTQ | {"lm_head": True}  # It stores no head all the same.
    reference = q.write(tmp_path, config, q.all_but(q.integers("gptq")), **no_biases)

    def change(tensors):
        del tensors["lm_head.weight"], tensors["model.layers.0.mlp.up_proj.g_idx"]
        tensors["model.layers.0.mlp.down_proj.bias"] = torch.zeros(256)

    edit_weights(tmp_path, change)
    edit(tmp_path / "config.json", remove=["dtype"])
    assert_loads(reference, tmp_path, "cpu", "int4_g128_f16_zp")
    assert Checkpoint(str(tmp_path)).dtype() == "float32"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_as_close_as_with_dequantized_weights(dtype, device, tmp_path):
    ranks = Ranks(choose_device(str(device)))
    reference = q.write(tmp_path / "awq", AWQ, q.all_but(q.integers("awq")))
    save(reference, tmp_path / "floats")
    exact = run(tmp_path / "floats", ranks)[2][0]
    ours, floats = (run(tmp_path / name, ranks, dtype=dtype)[2][0] for name in ("awq", "floats"))
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(floats - exact)


@pytest.mark.parametrize("choice", ROUNDED_FORMATS)
def test_quantize(choice, device, tmp_path):
    # Rows of 192 end in a short group, and those of 200 fit only fp8.
    model = tiny_model("llama-biased", tie_word_embeddings=True)
    result = run(save(model, tmp_path), Ranks(choose_device(str(device))), choice)
    format = ROUNDED_FORMATS[choice]
    assert formats_of(result[0]) == ([format] * 3 + [format if choice == "fp8" else None]) * 2
    assert_logits(rounded(model, format), result)


@pytest.mark.parametrize("choice", ["int4", "int8"])
def test_ranks_round_as_one_process_does(choice, tmp_path):
    model = tiny_model("llama-biased", **q.SHAPE | {"head_dim": 64})
    result = run_on_two_ranks(save(model, tmp_path), choice)
    assert_logits(rounded(model, ROUNDED_FORMATS[choice]), result)


def test_quantize_holds_the_floats_of_one_matrix_at_a_time(tmp_path):
    class WatchedArrays(NumpyArrays):
        def __init__(self):
            self.alive, self.most = set(), 0

        def zeros(self, shape, dtype):
            array = super().zeros(shape, dtype)
            if dtype == "float32" and len(shape) == 2 and min(shape) >= 256:
                self.alive.add(key := object())
                weakref.finalize(array.base, self.alive.remove, key)
                self.most = max(self.most, len(self.alive))
            return array

    save(tiny_model("llama3", **q.SHAPE), tmp_path)
    load_weights(Checkpoint(str(tmp_path)), arrays := WatchedArrays(), Ranks(), None, "int4")
    assert (arrays.most, len(arrays.alive)) == (1, 0)
