"""`accelerate` on models with experts, and the experts implementation "infini"."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe

from infini import ops
from infini.ops.transformers import accelerate
from tests.faces import test_transformers_changes as changes
from tests.faces.test_transformers import operators_run, padded_batch
from tests.faces.test_transformers_changes import IDS, assert_close, assert_same_effect, logits
from tests.faces.test_transformers_quantize import SMALL
from tests.support.tiny_models import EXPERT_FAMILIES, ROUNDED_FORMATS, rounded, tiny_model

# Each family's sparse MLP in the first layer, and its router.
BLOCKS = {
    "granitemoe": ("model.layers.0.block_sparse_moe", "router"),
    "mixtral": ("model.layers.0.mlp", "gate"),
    "qwen3_moe": ("model.layers.0.mlp", "gate"),
}
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def calls_of(name, model):
    with mock.patch.object(ops, name, wraps=getattr(ops, name)) as calls:
        model(IDS.to(model.device))
    return calls.call_count


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_what_is_replaced(family):
    model = tiny_model(family, **SMALL)
    stock, expected = operators_run(model, padded_batch("cpu")), logits(model)
    with accelerate(model) as acceleration:
        assert "2 sparse MLP" in str(acceleration)
        assert "2 experts" in str(acceleration)
        assert calls_of("topk_softmax", model) == 2
        ours = operators_run(model, padded_batch("cpu"))
        with torch.enable_grad():  # Each module is called then.
            assert_close(logits(model), expected)
    assert "infini::fused_experts" in ours
    assert {"aten::topk", "aten::linear", "aten::silu"} <= stock - ours
    assert operators_run(model, padded_batch("cpu")) == stock


@pytest.mark.parametrize(
    "settings",
    [{"norm_topk_prob": False}, {"mlp_only_layers": [0], "intermediate_size": 5}],
    ids=str,
)
def test_settings_of_qwen(settings, device):
    model = tiny_model("qwen3_moe", **SMALL | settings).to(device)
    expected = logits(model)
    accelerate(model)
    assert_close(logits(model), expected)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_half_precision(family, device):
    # With every expert chosen, no rounding can change a choice.
    model = tiny_model(family, **SMALL, num_experts_per_tok=5).to(device, torch.bfloat16)
    exact, before = logits(copy.deepcopy(model).float()), logits(model)
    accelerate(model)
    assert (logits(model) - exact).norm() < 1.25 * (before - exact).norm()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_router_logits(family, device):
    model, ids = tiny_model(family, **SMALL).to(device), IDS.to(device)
    expected = copy.deepcopy(model)(ids, output_router_logits=True)
    accelerate(model)
    model(ids)
    actual = model(ids, output_router_logits=True)
    assert len(actual.router_logits) == 2
    for name in ("router_logits", "aux_loss", "logits"):
        assert_close(actual[name], expected[name])


@pytest.mark.parametrize("part", ["", ".router", ".experts", ".experts.act_fn"])
@pytest.mark.parametrize(
    "change",
    [
        changes.hook,
        changes.pre_hook_in_place,
        changes.global_hook,
        changes.wrap,
        changes.patch_class,
    ],
)
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_a_change_to_a_module(family, change, part, device, monkeypatch):
    ramp = changes.ramp  # It would double the ids of experts.
    monkeypatch.setattr(changes, "ramp", lambda x: ramp(x) if x.is_floating_point() else 1)
    block, router = BLOCKS[family]
    name = block + part.replace("router", router)
    assert_same_effect(functools.partial(change, name=name), device, family)


def patch_the_gate_of_the_class(model, spy):
    cls = type(model.get_submodule(EXPERTS))
    return mock.patch.object(cls, "_apply_gate", spy.around(cls._apply_gate))


def patch_the_gate_of_the_module(model, spy):
    experts = model.get_submodule(EXPERTS)
    experts._apply_gate = spy.around(experts._apply_gate)


def register_an_implementation(model, spy):
    patched = spy.around(moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    return mock.patch.dict(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, grouped_mm=patched)


def choose_fewer_experts(model, spy):
    model.model.layers[0].mlp.gate.top_k = 1


def send_tokens_to_another_rank(model, spy):
    def drop(module, inputs, out):
        return *out[:2], out[2].masked_fill(out[2] == 1, module.num_experts)

    model.model.layers[0].mlp.gate.register_forward_hook(drop)


def train_with_jitter(model, spy):
    model.model.layers[0].mlp.train().jitter_noise = 0.5
    torch.manual_seed(0)


def give_the_keys_their_own_eps(model, spy):
    model.model.layers[0].self_attn.k_norm.variance_epsilon = 1.0


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", patch_the_gate_of_the_class),
        ("mixtral", patch_the_gate_of_the_module),
        ("mixtral", register_an_implementation),
        ("mixtral", choose_fewer_experts),
        ("mixtral", send_tokens_to_another_rank),
        ("mixtral", train_with_jitter),
        ("qwen3_moe", give_the_keys_their_own_eps),
    ],
)
def test_other_changes(family, change, device):
    assert_same_effect(change, device, family)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "quantize"), [("granitemoe", None), ("qwen3_moe", "int8")])
def test_compiles_as_one_graph(family, quantize, backend, device):
    model, ids = tiny_model(family, **SMALL).to(device), IDS.to(device)
    # One layer calls its modules, and the other does not.
    block = model.get_submodule(BLOCKS[family][0])
    block.experts.register_forward_hook(lambda module, inputs, out: 2 * out)
    reference = copy.deepcopy(model)
    expected = (rounded(reference, ROUNDED_FORMATS[quantize]) if quantize else reference)(
        ids
    ).logits
    accelerate(model, quantize=quantize)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_close(compiled(ids, use_cache=False).logits, expected)
    run = operators_run(compiled, {"input_ids": ids, "use_cache": False})
    assert {"infini::topk_softmax", "infini::fused_experts"} <= run


@pytest.mark.parametrize(
    ("family", "choice"), [("granitemoe", "int4"), ("mixtral", "int8"), ("qwen3_moe", "fp8")]
)
def test_quantize(family, choice, device, tmp_path):
    model = tiny_model(family, **SMALL).to(device)
    reference = rounded(copy.deepcopy(model), ROUNDED_FORMATS[choice])
    before, expected = model.get_memory_footprint(), logits(reference)
    acceleration = accelerate(model, quantize=choice)
    assert (len(acceleration.quantized), acceleration.unquantized) == (10, {})
    assert model.get_memory_footprint() < 0.7 * before
    assert calls_of("topk_softmax", model) == 2
    assert_close(logits(copy.deepcopy(model)), expected)
    with torch.enable_grad():
        assert_close(logits(model), expected)

    model.save_pretrained(tmp_path)
    torch.save(model, file := io.BytesIO())
    assert b"infini.ops" not in file.getvalue()
    file.seek(0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    acceleration.undo()
    for stock in (saved, torch.load(file, weights_only=False), model):
        assert repr(stock) == repr(reference)
        torch.testing.assert_close(stock.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_quantized_experts_load_weights_and_refuse_what_they_cannot_do():
    model, other = (tiny_model("mixtral", **SMALL) for _ in range(2))
    accelerate(model, quantize="int8")
    other.get_submodule(EXPERTS).down_proj.neg_()
    model.load_state_dict(other.state_dict())
    assert_close(logits(model), logits(rounded(other, ROUNDED_FORMATS["int8"])))

    experts = model.get_submodule(EXPERTS)
    with pytest.raises(AttributeError, match="no gate_up_proj until undo"):
        experts.gate_up_proj.neg_()
    experts.act_fn = nn.Tanh()
    with pytest.raises(RuntimeError, match="cannot call their act_fn"):
        model(IDS)


def test_experts_that_cannot_be_quantized_are_listed():
    model = tiny_model("mixtral", **SMALL | {"intermediate_size": 40})
    model.get_submodule(EXPERTS).act_fn.register_forward_hook(lambda module, inputs, out: -out)
    assert accelerate(model, quantize="int4").unquantized == {
        EXPERTS: "its activation or its implementation is not the stock one",
        EXPERTS.replace("0", "1"): "int4 needs a multiple of 32 inputs",
    }


@pytest.mark.parametrize(("model_type", "is_ours"), [("olmoe", True), ("gpt_oss", False)])
def test_any_model_may_name_the_implementation(model_type, is_ours, device):
    shape = {"vocab_size": 256, "num_hidden_layers": 2, "num_local_experts": 4, "eos_token_id": 0}
    shape |= {"num_experts_per_tok": 2, "initializer_range": 0.2, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(model_type, **SMALL | shape)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    expected = logits(model.to(device).eval())
    model.set_experts_implementation("infini")
    assert_close(logits(model), expected)
    assert (
        "infini::fused_experts" in operators_run(model, {"input_ids": IDS.to(device)})
    ) == is_ours
