"""`accelerate(quantize=...)` gives the stock model with rounded weights, in less memory."""

import copy
import io
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from infini.ops.transformers import accelerate
from tests.faces.test_transformers import operators_run, padded_batch
from tests.faces.test_transformers_changes import IDS, assert_close, logits
from tests.support.tiny_models import ROUNDED_FORMATS, rounded, tiny_model

SMALL = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2}
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def small_model(family="llama-biased"):
    return tiny_model(family, **SMALL)


def quantized(choice="int4", family="llama-biased", device="cpu"):
    """The model, its `Acceleration`, and a stock model with the same weights."""
    model = small_model(family).to(device)
    reference = rounded(copy.deepcopy(model), ROUNDED_FORMATS[choice])
    return model, accelerate(model, quantize=choice), reference


@pytest.mark.parametrize("family", ["llama-biased", "qwen3"])
@pytest.mark.parametrize("choice", ROUNDED_FORMATS)
def test_logits(choice, family, device):
    model, acceleration, reference = quantized(choice, family, device)
    assert_close(logits(model), logits(reference))
    assert str(acceleration).splitlines()[1:] == [f"quantized 14: {ROUNDED_FORMATS[choice]}"]
    with torch.enable_grad():  # Each module is called then.
        assert_close(logits(model), logits(reference))


def test_the_floats_are_freed():
    model = small_model()
    weight, before = weakref.ref(model.get_submodule(UP).weight), model.get_memory_footprint()
    acceleration = accelerate(model, quantize="int4")
    assert weight() is None
    assert model.get_memory_footprint() < 0.6 * before
    assert "lm_head" not in acceleration.quantized
    assert "infini::silu_and_mul" in operators_run(model, padded_batch("cpu"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_as_one_graph(backend, device):
    model, _, reference = quantized(device=device)
    for each in (model, reference):  # One layer calls its modules, and the other does not.
        each.get_submodule(UP).register_forward_hook(lambda module, inputs, out: 2 * out)
    torch.compiler.reset()
    compiled, ids = torch.compile(model, fullgraph=True, backend=backend), IDS.to(device)
    assert_close(compiled(ids, use_cache=False).logits, reference(ids).logits)


def test_an_earlier_hook_holds():
    model, seen = small_model(), []
    model.get_submodule(UP).register_forward_hook(lambda module, inputs, out: seen.append(out))
    assert UP in accelerate(model, quantize="fp8").quantized
    model(IDS)
    assert [out.shape for out in seen] == [(*IDS.shape, 160)]


def test_what_cannot_be_quantized_is_listed():
    model = tiny_model("llama3")
    first, second = model.model.layers
    second.self_attn.k_proj.weight = first.self_attn.k_proj.weight
    prune.identity(first.self_attn.q_proj, "weight")
    first.mlp.up_proj = nn.Sequential(first.mlp.up_proj)
    unquantized = accelerate(model, quantize="int8").unquantized
    assert {name.removeprefix("model.layers."): why for name, why in unquantized.items()} == {
        "0.self_attn.q_proj": "it is not a plain linear",
        **{f"{layer}.self_attn.k_proj": "its weight is shared" for layer in "01"},
        "0.mlp.up_proj.0": "the module that holds it may read its weight",
        **{f"{layer}.mlp.down_proj": "int8 needs a multiple of 32 inputs" for layer in "01"},
    }
    assert logits(model).isfinite().all()


def test_undo_leaves_a_stock_model_with_the_rounded_weights():
    model, acceleration, reference = quantized()
    acceleration.undo()
    assert vars(model.get_submodule(UP)).keys() == vars(reference.get_submodule(UP)).keys()
    assert repr(model) == repr(reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert not accelerate(model).skipped


def test_files_hold_stock_floats(tmp_path):
    model, _, reference = quantized()
    model.save_pretrained(tmp_path)
    torch.save(model, file := io.BytesIO())
    assert b"infini.ops" not in file.getvalue()
    file.seek(0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for loaded in (saved, torch.load(file, weights_only=False)):
        assert torch.equal(logits(loaded), logits(reference))
    assert_close(logits(model), logits(reference))


def test_a_deep_copy_stays_quantized():
    model, acceleration, reference = quantized()
    twin = copy.deepcopy(model)
    acceleration.undo()
    assert "infini::quantized_linear" in operators_run(twin, padded_batch("cpu"))
    assert_close(logits(twin), logits(reference))


def test_loaded_weights_are_rounded():
    model, other = quantized()[0], small_model()
    other.get_submodule(UP).weight.neg_()
    state = other.state_dict()
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    model.model.rotary_emb = other.model.rotary_emb  # Its buffers are in no state dict.
    assert_close(logits(model), logits(rounded(copy.deepcopy(other), ROUNDED_FORMATS["int4"])))
    with pytest.raises(
        RuntimeError, match=r"up_proj.weight must have shape \[160, 64\], got \[1\]"
    ):
        model.load_state_dict(state | {f"{UP}.weight": torch.ones(1)})
    assert f"{UP}.weight" in model.load_state_dict({}, strict=False).missing_keys


def test_the_weight_cannot_be_read_or_set():
    up = quantized()[0].get_submodule(UP)
    with pytest.raises(AttributeError, match="no weight until undo"):
        up.weight.neg_()
    with pytest.raises(AttributeError, match="no weight until undo"):
        up.weight = nn.Parameter(torch.ones(160, 64))


def test_other_dtypes():
    model, acceleration, reference = quantized()
    exact = logits(reference)
    with torch.autocast("cpu", torch.bfloat16):
        assert (logits(model) - exact).norm() < 2 * (logits(reference) - exact).norm()
    model.half(), reference.half()
    assert (logits(model) - exact).norm() < 2 * (logits(reference) - exact).norm()
    acceleration.undo()
    assert model.get_submodule(UP).weight.dtype == torch.float16


@pytest.mark.cuda
@pytest.mark.parametrize("choice", ["int4", "int8", "fp8"])
def test_another_platform_rounds_the_weights_again(choice):
    model, _, reference = quantized(choice)
    for place in ("cuda", "cpu"):
        reference = rounded(reference.to(place), ROUNDED_FORMATS[choice])
        assert_close(logits(model.to(place)), logits(reference))
    up = model.get_submodule(UP)
    up.packed = up.packed.cuda()
    with pytest.raises(RuntimeError, match="packed for cpu were copied to cuda"):
        up(torch.ones(1, 64, device="cuda"))


@pytest.mark.parametrize("choice", ["int3", "", True, "nvfp4", "q4_k"])
def test_a_wrong_choice_changes_nothing(choice):
    model = small_model()
    before = logits(model)
    with pytest.raises(ValueError, match=f"quantize.*{choice}"):
        accelerate(model, quantize=choice)
    assert torch.equal(logits(model), before)
    assert not accelerate(model).skipped
