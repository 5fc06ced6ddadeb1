"""`generate` on quantized models: what it prints, and what it refuses in one line."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infini.ops._commands import main
from infini.ops.runner.quantization import patterns
from tests.runner import quantized_checkpoints as q
from tests.runner.support import edit, edit_weights, examples
from tests.runner.test_damaged_files import damaged
from tests.runner.test_quantized import AWQ, CHECKPOINTS, FP8, GPTQ

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="session")
def original_gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    q.write(folder, GPTQ, q.all_but(q.integers("gptq")))
    return folder


@pytest.fixture
def gptq(original_gptq, tmp_path):
    return shutil.copytree(original_gptq, tmp_path / "gptq")


def compressed(format="pack-quantized", targets=("Linear",), others=None, **weights):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return config | (others or {})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, ["quant_method", "bitsandbytes"]),
        ({"quant_method": "fbgemm_fp8"}, ["fbgemm_fp8"]),
        ({"bits": 4}, ["quant_method", "nothing"]),
        ("gptq", ["quantization_config", "an object"]),
        (GPTQ | {"bits": 3}, ["bits", "3"]),
        (GPTQ | {"bits": 8}, ["qweight", "must have shape [64, 384]"]),
        (GPTQ | {"group_size": 16}, ["group_size", "16"]),
        (GPTQ | {"group_size": 64}, ["qzeros", "must have shape"]),
        (GPTQ | {"checkpoint_format": "marlin"}, ["checkpoint_format", "marlin"]),
        (GPTQ | {"is_marlin_format": True}, ["is_marlin_format"]),
        (GPTQ | {"pack_dtype": "int16"}, ["pack_dtype", "int16"]),
        (GPTQ | {"lm_head": True}, ["lacks lm_head.qweight"]),
        (GPTQ | {"dynamic": {".*up": {"bits": 2}}}, ["dynamic", ".*up", "bits", "2"]),
        (GPTQ | {"dynamic": {"-:(": {}}}, ["dynamic", "regular expressions", '"("']),
        (GPTQ | {"dynamic": {"-:.*up": {}}}, ["lacks model.layers.0.mlp.up_proj.weight"]),
        (GPTQ | {"modules_in_block_to_quantize": [[1]]}, ["modules_in_block_to_quantize"]),
        (AWQ | {"version": "gemv"}, ["version", "gemv"]),
        (AWQ | {"zero_point": False}, ["zero_point", "false"]),
        (AWQ | {"backend": "llm-awq"}, ["backend", "llm-awq"]),
        (AWQ, ["qweight", "must have shape"]),
        (FP8 | {"fmt": "e5m2"}, ["fmt", "e5m2"]),
        (FP8 | {"weight_block_size": [64, 64]}, ["weight_block_size", "[64, 64]"]),
        (FP8 | {"modules_to_convert": ["embed_tokens"]}, ["modules_to_convert"]),
        ({"quant_algo": "W4A8_AWQ"}, ["quant_algo", "W4A8_AWQ"]),
        ({"quant_algo": "NVFP4", "group_size": 32}, ["group_size", "32"]),
        (compressed("marlin-24"), ["format", "marlin-24"]),
        (compressed("dense"), ["format", "dense"]),
        (compressed("mxfp8-quantized"), ["format", "mxfp8-quantized"]),
        (compressed(num_bits=2), ["num_bits", "2"]),
        (compressed(group_size=16), ["group_size", "16"]),
        (compressed("float-quantized", type="float", symmetric=False), ["symmetric", "false"]),
        (compressed(targets=["Embedding"]), ["model.embed_tokens"]),
        (compressed(targets=["re:a{99999999999}"]), ["config_groups", "regular expressions"]),
        (compressed(others={"ignore": "lm_head"}), ["ignore", "a list"]),
        (
            compressed(others={"sparsity_config": {"format": "sparse-24-bitmask"}}),
            ["sparsity_config", "sparse-24-bitmask"],
        ),
        (
            compressed(others={"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}),
            ["transform_config", "hadamard"],
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_refused_by_name(gptq, assert_refused, config, words):
    edit(gptq / "config.json", quantization_config=config)
    assert_refused(gptq, *words)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("g_idx", lambda g_idx: g_idx + 1, ["g_idx", UP, "1 to 2"]),
        ("qweight", lambda qweight: qweight.float(), ["qweight", "I32", "F32"]),
        ("scales", lambda scales: scales * torch.nan, ["not finite"]),
    ],
)
def test_damaged_tensors(gptq, assert_refused, name, change, words):
    key = f"{UP}.{name}"
    edit_weights(gptq, lambda tensors: tensors.update({key: change(tensors[key])}))
    assert_refused(gptq, *words)


def test_a_width_that_the_format_cannot_hold(tmp_path, assert_refused):
    q.write(tmp_path, GPTQ, q.all_but(q.integers("gptq")), intermediate_size=200)
    assert_refused(tmp_path, "down_proj", "multiple of 32", "200")


def test_a_pattern_that_backtracks_for_ever(gptq, assert_refused, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    edit(gptq / "config.json", quantization_config=compressed(targets=["re:((.*)*)*!"]))
    assert_refused(gptq, "config_groups", "over 0.1 s")


@examples(100)
@given(data=st.data())
def test_any_value_anywhere_in_the_config(gptq, generate, data):
    configs = [config for config, *_ in CHECKPOINTS.values()]
    config = json.loads(json.dumps(data.draw(st.sampled_from(configs))))
    edit(
        gptq / "config.json",
        quantization_config=damaged(data, config, data.draw(st.integers(1, 4))),
    )
    status, _, err = generate(gptq, "--raw", "--prompt", "a", "--max-tokens", "1")
    assert status == 0 or (status, err[:7], err.count("\n")) == (1, "error: ", 1)


def test_quantize_takes_only_floats_and_known_formats(gptq, folder, assert_refused):
    assert_refused(gptq, "--quantize", "already quantized by gptq", flags=["--quantize", "int4"])
    assert_refused(folder, "--quantize", "int4, int8, fp8", "int3", flags=["--quantize", "int3"])
    assert_refused(folder, "quantize_weight", "nvfp4", flags=["--quantize", "nvfp4"])
    assert_refused(folder, "--quantize must be", "q4_k", flags=["--quantize", "q4_k"])


def test_random_weights(gptq, folder, capfd):
    flags = ["generate", "--prompt", "a", "--max-tokens", "2", "--dtype", "float16"]
    assert main([*flags, "--random-weights", str(folder), "--quantize", "int4"]) == 0
    out, err = capfd.readouterr()
    assert len(out.split()) == 2
    assert "note: 2 of 8 matrices stay in float16" in err
    assert ", float16, int4_g128_f16_zp] " in err
    assert main([*flags, "--random-weights", str(gptq)]) == 1
    assert "quantization_config must be absent" in capfd.readouterr().err


def test_the_cpu_needs_no_pytorch(gptq, folder):
    flags = ["generate", "--device", "cpu", "--prompt", "a", "--max-tokens", "2", "--model"]
    commands = [*flags, str(gptq)], [*flags, str(folder), "--quantize", "fp8"]
    script = (
        "import sys; sys.modules['torch'] = None; from infini.ops._commands import main; "
        f"sys.exit(any(map(main, {commands!a})))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
