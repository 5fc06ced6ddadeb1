"""Checkpoints as users have them: each works, or one line names the cause."""

import json
import struct
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load, load_file

from infini.ops._commands import main
from infini.ops.runner.checkpoint import Checkpoint
from infini.ops.runner.devices import NumpyArrays, Ranks
from infini.ops.runner.devices.torch_arrays import TorchArrays
from infini.ops.runner.models import load_weights
from tests.runner.support import INDEX, edit, edit_weights, shard
from tests.support.tiny_models import BEGIN, LLAMA3_ROPE, save, tiny_model


def test_sharded(folder, assert_same):
    assert len(shard(folder)) > 2
    assert_same(folder)


def test_tensors_larger_than_one_read(folder, generate, monkeypatch):
    whole = generate(folder)[1]
    monkeypatch.setattr("infini.ops.runner.checkpoint.mapped._ELEMENTS_PER_READ", 10_000)
    assert generate(folder)[1] == whole != ""


def test_a_header_is_parsed_once_and_not_for_each_tensor(folder, generate, monkeypatch):
    opened = mock.Mock(wraps=safe_open)
    monkeypatch.setattr("infini.ops.runner.checkpoint.tensor_files.safe_open", opened)
    assert generate(folder)[0] == 0
    assert opened.call_count == 1


@pytest.mark.parametrize("arrays", [NumpyArrays(), TorchArrays("cpu")], ids=["numpy", "torch"])
def test_tensors_at_odd_offsets(folder, arrays):
    """Early writers did not pad the header."""
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" "
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data[end:])
    head = load_weights(Checkpoint(str(folder)), arrays, Ranks()).vocabulary.head.weight.array
    assert head.tolist() == load(data)["lm_head.weight"].tolist()


def test_bom_and_crlf(folder, assert_same):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(settings["chat_template"])
    edit(folder / "tokenizer_config.json", remove=["chat_template"])
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(folder)


def test_utf_16(folder, assert_same, assert_refused):
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text(), encoding="utf-16")
    assert_same(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-16")
    assert_refused(folder, "chat_template.jinja", "not UTF-8")


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_old_spelling_of_rope(folder, assert_same, type_key):
    scaling = dict(LLAMA3_ROPE)
    scaling[type_key] = scaling.pop("rope_type")
    theta = scaling.pop("rope_theta")
    edit(folder / "config.json", remove=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert_same(folder)


def test_stored_head_wins_over_the_tied_flag(folder, assert_same):
    edit(folder / "config.json", tie_word_embeddings=True)
    assert_same(folder)


def test_saved_rotary_frequencies_are_harmless(folder, assert_same):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(32)}))
    assert_same(folder)


def test_named_chat_templates(folder, assert_same):
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    named = [{"name": "tools", "template": "x"}, {"name": "default", "template": template}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert_same(folder)


def test_truncation_in_the_tokenizer_does_not_cut_the_prompt(folder, assert_same):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit(folder / "tokenizer.json", truncation=truncation)
    assert_same(folder)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_stored_dtype_is_the_default(folder, generate, stored):
    save(tiny_model("llama3").to(getattr(torch, stored)), folder)
    assert f", {stored}]" in generate(folder)[2]
    assert ", float32]" in generate(folder, "--dtype", "float32")[2]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_list_of_end_tokens(folder, generate, file):
    edit(folder / file, eos_token_id=list(range(263)))
    status, out, err = generate(folder)
    assert (status, out) == (0, "\n")
    assert "; 1 generated" in err


def test_advised_sampling(folder, generate, assert_same):
    greedy = generate(folder)[1]
    edit(folder / "generation_config.json", do_sample=True, temperature=3.0)
    assert generate(folder, "--seed", "1")[1] not in (greedy, "")
    assert_same(folder, "--temperature", "0")


def test_an_advised_filter_applies_once_a_flag_turns_sampling_on(folder, assert_same):
    edit(folder / "generation_config.json", top_k=1)
    assert_same(folder, "--temperature", "9")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_advised_repetition_penalty(folder, generate, assert_same, file):
    plain, penalized = generate(folder)[1], generate(folder, "--repetition-penalty", "2")[1]
    edit(folder / file, repetition_penalty=2)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert generate(folder)[1] == penalized != plain
    assert_same(folder, "--repetition-penalty", "1")


@pytest.mark.parametrize(
    ("key", "value"), [("num_beams", 4), ("forced_eos_token_id", 0), ("bad_words_ids", [[1, 2]])]
)
def test_advice_that_we_lack_is_refused(folder, assert_refused, assert_same, key, value):
    edit(folder / "generation_config.json", **{key: value})
    assert_refused(folder, key, repr(value), "--ignore-generation-config")
    assert_same(folder, "--ignore-generation-config")


def test_a_filter_that_we_lack_is_refused_only_when_sampling(folder, assert_refused, assert_same):
    edit(folder / "generation_config.json", do_sample=True, typical_p=0.1)
    assert_refused(folder, "typical_p", "0.1")
    assert_same(folder, "--temperature", "0")


def test_the_defaults_of_transformers_are_accepted_when_spelled_out(folder, assert_same):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    edit(folder / "generation_config.json", **defaults)
    assert_same(folder)


@pytest.mark.parametrize("prompt", ["naïve café", "你好，世界", "مرحبا", "👩‍🔬 {{ x }}"])  # noqa: RUF001
def test_prompts_in_any_script_stream_whole_characters(folder, generate, prompt):
    text = Checkpoint(str(folder)).text()
    tokens = text.encode(prompt, chat=True)
    assert tokens.count(BEGIN) == 1
    assert "".join(map(text.decoder(), tokens)) == f"[user] {prompt}\n[assistant]"
    assert generate(folder, "--prompt", prompt)[0] == 0


def test_answer_is_cut_to_the_context(folder, generate):
    status, _, err = generate(folder, "--raw", "--prompt", "x" * 1023)
    assert status == 0
    assert "room for 1 tokens" in err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, ["model_type", "gpt2", "llama"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quantization_config", "hqq"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["rope_type", "longrope"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling", "dynamic"]),
        ({"rope_parameters": {"mrope_section": [8, 8, 16]}}, ["mrope_section"]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor", "0.5"]),
        ({"rope_parameters": {"rope_type": "llama3"}}, ["low_freq_factor", "nothing"]),
        ({"rope_interleaved": True}, ["rope_interleaved", "true"]),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, ["per_layer_config", "head_dim"]),
        ({"configuration_files": ["config.4.0.0.json"]}, ["configuration_files"]),
        ({"transformers_weights": "../a.safetensors"}, ["transformers_weights", "inside"]),
        ({"rms_norm_eps": 10**400}, ["rms_norm_eps", "10000"]),
        ({"sliding_window": 16}, ["sliding_window", "16"]),
        ({"layer_types": ["linear_attention"] * 2}, ["layer_types", "linear_attention"]),
        ({"hidden_size": None}, ["hidden_size", "null"]),
        ({"hidden_size": "192"}, ["hidden_size", '"192"']),
        ({"num_attention_heads": 0}, ["num_attention_heads", "got 0"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads", "got 4"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps", "NaN"]),
        ({"tie_word_embeddings": "false"}, ["tie_word_embeddings", '"false"']),
        ({"eos_token_id": "</s>"}, ["eos_token_id", "</s>"]),
        ({"intermediate_size": 201}, ["gate_proj", "[201, 192]", "[200, 192]"]),
        ({"num_hidden_layers": 3}, ["lacks model.layers.2."]),
        ({"num_hidden_layers": 1}, ["holds model.layers.1."]),
        ({"attention_bias": True}, ["lacks", "q_proj.bias"]),
        ({"vocab_size": 100}, ["token 256", "100"]),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_bad_or_unimplemented_setting(folder, assert_refused, changes, words):
    edit(folder / "config.json", **changes)
    assert_refused(folder, *words)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.001, 0.5], ids=["missing", "empty", "head", "half"])
def test_missing_or_truncated_file(folder, assert_refused, file, kept):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if kept is not None:
        (folder / file).write_bytes(data[: int(len(data) * kept)])
    assert_refused(folder, file)


def test_missing_shard(folder, assert_refused):
    lost = shard(folder)[1]
    lost.unlink()
    assert_refused(folder, lost.name, "missing")


@pytest.mark.parametrize("absolute", [False, True])
def test_shard_outside_the_folder(folder, assert_refused, absolute):
    moved = shard(folder)[0]
    outside = moved.rename(folder.parent / moved.name)
    path = str(outside) if absolute else f"../{moved.name}"
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(moved.name, path))
    assert_refused(folder, INDEX, "inside the model's folder")


def test_pickled_weights_are_not_loaded(folder, assert_refused):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "model.safetensors", "pickled")


def test_quantized_tensor(folder, assert_refused):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    assert_refused(folder, name, "I8")


@pytest.mark.parametrize(
    ("template", "word"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('a system message is required') }}", "a system message is required"),
        ("{% if %}", "Expected an expression"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'ab ' * 400000 }}", "added over 1048576 characters"),
        ("{{ 'ab ' * 10**9 }}", "needed over 256 MiB"),
    ],
)
def test_chat_template_is_sandboxed(folder, generate, assert_refused, template, word):
    (folder / "chat_template.jinja").write_text(template)
    assert_refused(folder, "chat template", word, "--raw")
    assert generate(folder, "--raw")[0] == 0


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
    ],
    ids=["loop", "expression"],
)
def test_endless_chat_template(folder, assert_refused, monkeypatch, template):
    monkeypatch.setattr("infini.ops.runner.checkpoint.chat_template.MAX_SECONDS", 0.2)
    (folder / "chat_template.jinja").write_text(template)
    assert_refused(folder, "chat_template.jinja", "ran for over 0.2 seconds", "--raw")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--raw", "--prompt", "x" * 1024], ["1024 tokens", "context of 1024"]),
        (["--raw", "--prompt", ""], ["empty"]),
        (["--prompt", "caf\udce9"], ["UTF-8", "character 3"]),
        (["--device", "tpu"], ["--device", "tpu"]),
        (["--device", "cuda:99"], ["cuda:99"]),
        (["--tensor-parallel"], ["torchrun"]),
    ],
    ids=["long", "empty", "latin-1", "unknown-device", "absent-device", "no-launcher"],
)
def test_bad_request(folder, assert_refused, flags, words):
    assert_refused(folder, *words, flags=flags)


def test_not_a_folder(folder, assert_refused):
    assert_refused(folder / "absent", "absent", "does not exist")
    assert_refused(folder / "config.json", "give its folder")


@pytest.mark.parametrize("path", ["~nobody-9/x", "x" * 300, "a\nb", "/dev/null/x"], ids=range(4))
def test_strange_path(assert_refused, capfd, path):
    assert_refused(path, repr(path))
    assert main(["generate", "--random-weights", path]) == 1
    assert repr(path) in capfd.readouterr().err


def test_folder_whose_name_is_not_utf_8(folder, assert_same):
    assert_same(folder.rename(folder.with_name("caf\udce9")))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_folder_in_place_of_a_file(folder, assert_refused, file):
    (folder / file).unlink(missing_ok=True)
    (folder / file).mkdir()
    assert_refused(folder, file, "Is a directory")
