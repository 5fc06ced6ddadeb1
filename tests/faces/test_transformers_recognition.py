"""`accelerate` knows a module by its code, and reports what it leaves."""

import importlib.util
import inspect
import linecache
import pydoc
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import finegrained_fp8, moe
from transformers.models.llama import modeling_llama

from infini.ops.transformers import _classes, _code, _known, accelerate
from tests.faces.test_transformers import operators_run
from tests.faces.test_transformers_changes import (
    IDS,
    assert_close,
    logits,
    runs_directly,
    small_model,
)
from tests.support.tiny_models import tiny_model

ROWS = _known.MODULES | _known.FUNCTIONS


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def example(path):
    model, _, name = path.rpartition(".")
    found = pydoc.locate(f"transformers.models.{model}.modeling_{model}.{name}")
    found = found or pydoc.locate(f"transformers.{path}")
    if found is finegrained_fp8.FP8Experts:  # It is decorated when a model is loaded.
        moe.use_experts_implementation(
            found, experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
        )
    return found


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="another version")
def test_each_fingerprint_is_that_of_its_example():
    examples = {row.example: example(row.example) for row in ROWS.values()}
    readings = {
        name: _code.read(each.forward, each) if isinstance(each, type) else _code.read(each)
        for name, each in examples.items()
    }
    actual = {name: reading.fingerprint for name, reading in readings.items()}
    assert actual == {row.example: fingerprint for fingerprint, row in ROWS.items()}


def test_a_later_version_with_the_same_code_is_direct(monkeypatch):
    model = small_model()
    monkeypatch.setattr(_classes, "_LAST_KNOWN_VERSION", (0, 0))
    monkeypatch.setattr(_classes._stock, "CLASSES", dict(_classes._stock.CLASSES))
    assert not accelerate(model).skipped
    assert runs_directly(model)


def test_another_family_with_llamas_code_is_direct():
    settings = small_model("llama3").config.to_dict()
    del settings["model_type"]
    model = transformers.MinistralForCausalLM(transformers.MinistralConfig(**settings)).eval()
    expected = logits(model)
    assert not accelerate(model).skipped
    assert_close(logits(model), expected)
    assert runs_directly(model)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Imports a copy of one of Llama's classes from another file, with some text replaced."""

    def load(name, old="", new="", after=""):
        text = inspect.getsource(getattr(modeling_llama, name))
        assert old in text
        path = tmp_path / "remote_llama.py"
        names = ", ".join(each for each in vars(modeling_llama) if not each.startswith("_"))
        header = f"from {modeling_llama.__name__} import {names}\n"
        path.write_text(header + text.replace(old, new) + after)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return getattr(module, name)

    return load


def accelerated_with(cls, name):
    model = small_model("llama3")
    model.get_submodule(name).__class__ = cls
    expected = logits(model)
    acceleration = accelerate(model)
    assert_close(logits(model), expected)
    return model, acceleration


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("hidden_states", "x"), ("input_dtype", "dtype")], ids=str
)
def test_a_copy_of_known_code_is_replaced(old, new, remote):
    _, acceleration = accelerated_with(remote("LlamaRMSNorm", old, new), "model.norm")
    assert acceleration.replaced["model.norm"] == "norm"


@pytest.mark.parametrize(
    "edit",
    [
        {"old": "self.weight * ", "new": "(1 + self.weight) * "},
        {"old": "pow(2)", "new": "pow(4)"},
        {"after": "    weight = property(lambda self: -self._parameters['weight'])\n"},
        {"after": "import types\ntorch = types.SimpleNamespace(float32=torch.float32, rsqrt=abs)"},
    ],
    ids=["formula", "constant", "property", "global"],
)
def test_other_code_under_a_known_name_is_left(edit, remote):
    _, acceleration = accelerated_with(remote("LlamaRMSNorm", **edit), "model.norm")
    assert acceleration.skipped == {"model.norm": "LlamaRMSNorm runs its own code"}


def test_a_file_that_changed_after_its_import_is_not_believed(remote, tmp_path):
    cls, path = remote("LlamaRMSNorm", "pow(2)", "pow(4)"), tmp_path / "remote_llama.py"
    path.write_text(path.read_text().replace("pow(4)", "pow(2)"))
    linecache.checkcache()
    assert "model.norm" in accelerated_with(cls, "model.norm")[1].skipped


def test_unknown_attention_code_runs_with_our_operator_in_it(remote):
    name = "model.layers.0.self_attn"
    cls = remote("LlamaAttention", "scaling=self.scaling", "scaling=3 * self.scaling")
    model, acceleration = accelerated_with(cls, name)
    assert acceleration.replaced[name] == "attention"
    assert "aten::scaled_dot_product_attention" not in operators_run(model, {"input_ids": IDS})
    unknown = {"input_ids": IDS, "new_feature": 1}
    assert "aten::scaled_dot_product_attention" in operators_run(model, unknown)


def test_the_report_lists_what_is_left():
    acceleration = accelerate(tiny_model("qwen3_5"))
    assert str(acceleration).splitlines() == [
        "replaced: 2 delta rule, 2 gated norm, 24 linear, 3 gated MLP, 9 norm, 1 attention",
        "skipped 3: Qwen3_5DecoderLayer runs its own code",
        "skipped 1: Qwen3_5TextRotaryEmbedding runs its own code",
    ]


@pytest.mark.parametrize(
    ("module", "shape", "operator"),
    [
        (lambda: nn.LayerNorm(8), (2, 3, 8), "layer_norm"),
        (lambda: nn.LayerNorm(8, bias=False), (8,), "layer_norm"),
        (lambda: nn.LayerNorm(8, elementwise_affine=False), (0, 8), "layer_norm"),
        (lambda: nn.LayerNorm((3, 8)), (2, 3, 8), None),
        (lambda: nn.RMSNorm(8, eps=0.5), (2, 3, 8), "rms_norm"),
        (lambda: nn.RMSNorm(8), (2, 3, 8), None),
        (lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2), (4, 9), "conv1d"),
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9), None),
        (lambda: nn.Conv1d(4, 4, 3, groups=4), (2, 4, 9), None),
        (lambda: nn.Conv2d(3, 6, 2, stride=2), (2, 3, 4, 6), "conv2d"),
        (lambda: nn.Conv2d(3, 6, 2).to(memory_format=torch.channels_last), (2, 3, 4, 6), None),
        (lambda: nn.Conv3d(3, 6, 2, stride=2, bias=False), (5, 3, 2, 2, 2), "conv3d"),
    ],
)
def test_pytorchs_modules(module, shape, operator):
    model, x = small_model(), torch.randn(shape)
    model.extra = module = module()
    for parameter in module.parameters():
        parameter.normal_()
    expected = module(x)
    accelerate(model)
    assert_close(module(x), expected)
    assert module(x).stride() == expected.stride()
    ours = {name for name in operators_run(lambda: module(x), {}) if name.startswith("infini::")}
    assert ours == ({f"infini::{operator}"} if operator else set())
