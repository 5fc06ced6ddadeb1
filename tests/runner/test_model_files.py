"""The config, the index and the weights combine into the model that `from_pretrained` loads."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load, save_file

from infini.ops.runner.checkpoint import Checkpoint, Sampling
from infini.ops.runner.devices import NumpyArrays, Ranks
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights, model_types
from tests.runner.support import INDEX, edit, edit_weights, shard
from tests.support.tiny_models import LLAMA3_ROPE, random_prompt, save, tiny_model

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
PROMPT = random_prompt(80)
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0}
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def our_logits(folder):
    arrays, ranks = NumpyArrays(), Ranks()
    model = load_weights(Checkpoint(str(folder)), arrays, ranks, "float32")
    engine = Engine(model, arrays, ranks, [PROMPT], 1, Sampling())
    engine.prefill()
    return engine.logits[0]


@torch.no_grad()
def assert_same_logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    expected = model(torch.tensor([PROMPT])).logits[0, -1]
    np.testing.assert_allclose(our_logits(folder), expected, rtol=0, atol=1e-3)


def without(values, key):
    return {name: value for name, value in values.items() if name != key}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", {ORIGINAL_CONTEXT: 512}),
        ("llama3", {"rope_parameters": without(LLAMA3_ROPE, ORIGINAL_CONTEXT)}),
        ("llama3", {"rope_theta": 100.0}),
        ("llama3", {"rope_theta": 100.0, "rope_parameters": LINEAR_ROPE}),
        ("llama3", {"rope_scaling": LINEAR_ROPE}),
        ("llama3", {"rope_scaling": None}),
        ("llama3", {"rope_scaling": {}}),
        ("llama3", {"rope_parameters": {"type": "default", **LINEAR_ROPE}}),
        ("llama3", {"rope_parameters": None}),
        ("llama3", {"architectures": ["LLaMAForCausalLM"]}),
        ("llama3", {"remove": ["architectures", "rms_norm_eps", "tie_word_embeddings"]}),
        ("llama3", {"pretraining_tp": 2, "per_layer_config": {}}),
        ("llama-biased", {"head_dim": None}),
        ("mistral", {"architectures": ["LlamaForCausalLM"], "attention_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"remove": ["layer_types"]}),
        ("qwen2", {"remove": ["layer_types", "use_sliding_window"]}),
        ("qwen2", {"remove": ["layer_types", "max_window_layers"]}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"remove": ["head_dim", "rope_parameters", "max_position_embeddings"]}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value,
)
def test_config(tmp_path, family, changes):
    edit(save(tiny_model(family), tmp_path) / "config.json", **changes)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("model_type", model_types())
def test_defaults_of_a_config(model_type):
    ours = importlib.import_module(f"infini.ops.runner.models.{model_type}").DEFAULTS
    theirs = transformers.CONFIG_MAPPING[model_type]
    theirs = theirs.sub_configs.get("text_config", theirs)
    ours = without(without(ours, "norm_weight_bias"), "partial_rotary_factor")  # No attributes.
    names = {"rope_theta": "default_theta"}
    assert ours == {key: getattr(theirs, names.get(key, key)) for key in ours}


@pytest.mark.parametrize("absent", [HEAD, EMBEDDING, None])
def test_tied_weights_under_either_name_or_both(folder, absent):
    edit(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, lambda tensors: tensors.pop(absent, None))
    assert_same_logits(folder)


def test_untied_weights_do_not_stand_in_for_each_other(folder, assert_refused):
    edit_weights(folder, lambda tensors: tensors.pop(HEAD))
    assert_refused(folder, f"lacks {HEAD}")


def test_model_saved_without_its_head(tmp_path):
    save(tiny_model("llama-tied-linear-rope").model, tmp_path)
    assert_same_logits(tmp_path)


def test_model_saved_inside_a_wrapper(folder):
    tensors = load((folder / "model.safetensors").read_bytes())
    save_file({f"model.{name}": tensors[name] for name in tensors}, folder / "model.safetensors")
    assert_same_logits(folder)


def test_float64_weights(folder):
    save(tiny_model("llama3").double(), folder)
    assert_same_logits(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16"},
        {"dtype": None},
        {"remove": ["dtype"], "torch_dtype": "float32"},
        {"dtype": "bfloat16", "torch_dtype": "float32"},
    ],
)
def test_default_dtype(folder, changes):
    save(tiny_model("llama3").half(), folder)
    edit(folder / "config.json", **changes)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).dtype
    assert getattr(torch, Checkpoint(str(folder)).dtype()) == expected


def test_a_single_file_comes_before_an_index(folder, tmp_path):
    shard(folder)
    other = save(tiny_model("llama3").half(), tmp_path / "other")
    shutil.copy(other / "model.safetensors", folder)
    assert_same_logits(folder)


@pytest.mark.parametrize("name", ["model.safetensors", INDEX])
def test_the_config_names_the_weights(folder, name):
    if name == INDEX:
        shard(folder)
    (folder / name).rename(folder / f"other-{name}")
    edit(folder / "config.json", transformers_weights=f"other-{name}")
    assert_same_logits(folder)


def test_an_index_that_omits_or_misplaces_a_tensor(folder):
    shard(folder)
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    del homes["model.layers.0.input_layernorm.weight"]
    assert homes["model.norm.weight"] != homes[EMBEDDING]
    edit(folder / INDEX, weight_map=homes | {"model.norm.weight": homes[EMBEDDING]})
    assert_same_logits(folder)


def test_of_several_copies_the_one_that_the_index_names_is_used(folder, original):
    name = "model.layers.1.self_attn.q_proj.weight"
    shards = shard(folder)
    home = json.loads((folder / INDEX).read_text())["weight_map"][name]
    assert shards[0].name < home < shards[-1].name
    for file in shards:
        stale = {name: torch.zeros(384, 192), HEAD: torch.zeros(263, 192)}
        save_file(stale | load(file.read_bytes()), file)
    np.testing.assert_array_equal(our_logits(folder), our_logits(original))
