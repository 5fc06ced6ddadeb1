"""`accelerate` on one family for each mechanism that Llama lacks."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.integrations import finegrained_fp8

from infini import ops
from infini.ops.transformers import accelerate
from tests.faces import test_transformers_changes as changes
from tests.faces.test_transformers import assert_same, generate, operators_run, padded_batch
from tests.faces.test_transformers_changes import IDS, assert_close, assert_same_effect, logits
from tests.support.tiny_models import OTHER_FAMILIES, random_prompt, tiny_model

SDPA = "scaled_dot_product_attention"
_QWEN3_5 = {"causal_conv1d", "gated_delta_rule", "rms_norm_gated", "silu_and_mul"}
# Beside the products, the norms and attention.
OPERATORS = {
    "gemma3": {"act_and_mul"},
    "gpt_oss": {"topk_softmax", "fused_experts"},
    "deepseek_v3": {"grouped_topk", "fused_experts", "silu_and_mul"},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | {"topk_softmax", "fused_experts"},
}
PYTORCHS = {
    f"aten::{name}"
    for name in ("linear", "rsqrt", "layer_norm", "convolution", "topk", "softmax", SDPA)
}
LAYER = "model.layers.0"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_runs_on(names, model, batch):
    run = operators_run(model, batch)
    assert {f"infini::{name}" for name in ("linear", SDPA, *names)} <= run
    assert not run & PYTORCHS


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_logits_and_greedy_tokens(family, device):
    model = tiny_model(family).to(device)
    # Longer than each window, and than a chunk of the delta rule.
    single = {"input_ids": torch.tensor([random_prompt(70)], device=device)}
    batches = single, padded_batch(device)
    expected = [(model(**batch).logits, generate(model, batch)) for batch in batches]
    accelerate(model)
    for batch, (prompt, tokens) in zip(batches, expected, strict=True):
        torch.testing.assert_close(model(**batch).logits, prompt, rtol=0, atol=1e-3)
        assert_same(generate(model, batch), tokens)

    operators = {"rms_norm", *OPERATORS[family]}
    assert_runs_on(operators, model, single)
    cache = model(**single).past_key_values
    assert_runs_on(
        operators, model, {"input_ids": IDS[:1, :1].to(device), "past_key_values": cache}
    )


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_cache_passes_between_stock_and_accelerated_steps(family, device):
    model, ids = tiny_model(family).to(device), padded_batch(device)["input_ids"]
    expected, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
    pieces = [(2, True), (1, True), (1, False), (19, True), (1, True), (5, False), (1, True)]
    actual = []
    for piece, (_, is_ours) in zip(ids.split([n for n, _ in pieces], 1), pieces, strict=True):
        with accelerate(model) if is_ours else torch.no_grad():
            actual.append(model(piece, past_key_values=cache).logits)
    torch.testing.assert_close(torch.cat(actual, 1), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_half_precision_loses_no_more_than_before(family, device):
    # With every expert chosen, no rounding can change a choice.
    everyone = {"num_experts_per_tok": 12, "topk_group": 4} if family == "deepseek_v3" else {}
    model = tiny_model(family, **{"num_experts_per_tok": 5} | everyone).to(device, torch.bfloat16)
    ids = padded_batch(device)["input_ids"]
    exact, before = copy.deepcopy(model).float()(ids).logits, model(ids).logits
    accelerate(model)
    # A few tokens whose delta rule gives nearly zero would decide a norm.
    assert (model(ids).logits - exact).abs().median() < 1.25 * (before - exact).abs().median()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family == "qwen3_5" else pytest.mark.slow)
        for family in OTHER_FAMILIES
    ],
)
def test_a_step_compiles_as_one_graph(family, device):
    model, ids = tiny_model(family).to(device), IDS.to(device)
    expected = model(ids).logits
    accelerate(model)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    model(ids[:, :5], past_key_values=cache)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    step = {"input_ids": ids[:, 5:6].clone(), "past_key_values": cache}
    torch.testing.assert_close(compiled(**step).logits, expected[:, 5:6], rtol=0, atol=1e-3)
    assert_runs_on(OPERATORS[family], compiled, step)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_forward_works_with_gradients_on(family):
    model = tiny_model(family)
    expected = logits(model)
    accelerate(model)
    with torch.enable_grad():
        assert_close(logits(model), expected)


@pytest.mark.parametrize(
    "settings",
    [{"q_lora_rank": None}, {"rope_interleave": False, "norm_topk_prob": False}],
    ids=str,
)
def test_latent_attention_expands_no_cache_for_a_few_queries(settings, device):
    model = tiny_model("deepseek_v3", **settings).to(device)
    expected = logits(model)
    accelerate(model)
    with mock.patch.object(ops, SDPA, wraps=getattr(ops, SDPA)) as calls:
        assert_close(logits(model), expected)
    assert {call.args[1].shape[1] for call in calls.call_args_list} == {1}


def test_sinks_in_eager_attention_still_give_their_weights(device):
    model, ids = tiny_model("gpt_oss").to(device), IDS.to(device)
    stock = copy.deepcopy(model)
    accelerate(model)
    x = torch.randn(2, 7, model.config.hidden_size, device=device)
    angles = model.model.rotary_emb(x, torch.arange(7, device=device)[None])
    mask = torch.zeros(1, 1, 7, 7, device=device)
    assert_close(*(m.model.layers[0].self_attn(x, angles, mask) for m in (model, stock)))
    assert_close(*(m(ids, output_attentions=True).attentions for m in (model, stock)))


def test_sdpa_in_a_models_own_code_gives_its_weights():
    model, stock = tiny_model("gemma3"), tiny_model("gemma3")
    stock.set_attn_implementation("eager")
    accelerate(model)
    assert_close(*(m(IDS, output_attentions=True).attentions for m in (model, stock)))


@pytest.fixture
def small_families(monkeypatch):
    monkeypatch.setattr(changes, "_template", functools.cache(tiny_model))


@pytest.mark.usefixtures("small_families")
@pytest.mark.parametrize("change", [changes.hook, changes.patch_class], ids=["hook", "patch"])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma3", "mlp.act_fn"),
        ("gpt_oss", "self_attn"),
        ("deepseek_v3", "self_attn.kv_b_proj"),
        ("qwen3_5", "linear_attn"),
        ("qwen3_5", "linear_attn.norm"),
    ],
)
def test_a_change_to_a_module(family, name, change, device):
    assert_same_effect(functools.partial(change, name=f"{LAYER}.{name}"), device, family)


@pytest.mark.usefixtures("small_families")
@pytest.mark.parametrize(
    ("family", "module", "owner", "name"),
    [
        ("gemma3", "input_layernorm", "class", "_norm"),
        ("gemma3", "input_layernorm", "instance", "_norm"),
        ("gemma3", "mlp.act_fn", "instance", "act"),
        ("gemma3", "self_attn", "file", "apply_rotary_pos_emb"),
        ("gemma3", "self_attn", "functional", SDPA),
        ("gpt_oss", "self_attn", "file", "eager_attention_forward"),
        ("gpt_oss", "mlp.experts", "instance", "_apply_gate"),
        ("deepseek_v3", "self_attn", "instance", "expand_kv"),
        ("qwen3_5", "linear_attn", "file", "l2norm"),
        ("qwen3_5", "linear_attn", "file", "causal_conv1d_update"),
        ("qwen3_5", "linear_attn", "functional", "conv1d"),
    ],
)
def test_a_patched_function(family, module, owner, name, device):
    def patch(model, spy):
        instance = model.get_submodule(f"{LAYER}.{module}")
        target = {
            "instance": instance,
            "class": type(instance),
            "file": inspect.getmodule(instance),
            "functional": nn.functional,
        }[owner]
        return mock.patch.object(target, name, spy.around(getattr(target, name)))

    assert_same_effect(patch, device, family)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm.weight" in name.lower()), 0.2, generator=generator)
    return model.eval()


def test_bert(device):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=256, num_hidden_layers=2, **shape)
    model = randomized(transformers.BertForMaskedLM(config)).to(device)
    batch = padded_batch(device, "right")
    expected = model(**batch).logits
    accelerate(model)
    assert_close(model(**batch).logits, expected)
    assert_runs_on({"layer_norm"}, model, batch)
    with pytest.raises(ValueError, match="BertForMaskedLM, which has no decoder layers"):
        accelerate(transformers.BertForMaskedLM(config), quantize="int8")


def test_whisper(device):
    shape = {"d_model": 32, "num_mel_bins": 10, "max_source_positions": 15, "vocab_size": 256}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**shape, **ids, begin_suppress_tokens=None)
    model = randomized(transformers.WhisperForConditionalGeneration(config)).to(device)
    sound = torch.randn(2, 10, 30, generator=torch.Generator().manual_seed(0)).to(device)
    batch = {"input_features": sound, "decoder_input_ids": IDS.to(device)}

    def run():
        return model(**batch).logits, model.generate(sound, max_new_tokens=8)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = run()
    accelerate(model)
    assert_close(run(), expected)
    assert_runs_on({"layer_norm", "conv1d"}, model, batch)


def test_gpt2(device):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=4, vocab_size=256)
    model = randomized(transformers.GPT2LMHeadModel(config)).to(device)
    expected = logits(model)
    accelerate(model)
    assert_close(logits(model), expected)
    assert "aten::addmm" not in operators_run(model, padded_batch(device))


def loaded_from_mxfp4(folder):
    """A gpt-oss that `transformers` has expanded from a checkpoint in the published layout."""
    model, generator = tiny_model("gpt_oss"), torch.Generator().manual_seed(0)
    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = state.pop(name).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), generator=generator)
        # Some blocks lack the largest codes, or have only zeros.
        blocks[:, 0::3] &= 0xBB
        blocks[:, 1::7] &= 0x88
        scales = torch.randint(118, 124, blocks.shape[:-1], generator=generator)
        state |= {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    expand = transformers.Mxfp4Config(dequantize=True)
    return type(model).from_pretrained(folder, quantization_config=expand).float()


def test_published_mxfp4_experts_are_packed_without_loss(device, tmp_path):
    model = loaded_from_mxfp4(tmp_path)
    stock = copy.deepcopy(model).to(device)
    acceleration = accelerate(model, quantize="mxfp4")
    assert acceleration.quantized == {f"model.layers.{i}.mlp.experts": "mxfp4" for i in "01"}
    assert set(acceleration.unquantized.values()) == {"mxfp4 is for experts"}
    assert model.get_memory_footprint() < 0.6 * stock.get_memory_footprint()
    torch.testing.assert_close(logits(model.to(device)), logits(stock), rtol=0, atol=1e-3)
    acceleration.undo()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "kept"),
    [
        ("gemma3", set()),
        ("gpt_oss", set()),
        ("deepseek_v3", {"kv_b_proj"}),
        ("qwen3_5_moe", {"in_proj_a", "in_proj_b", "shared_expert_gate"}),
    ],
)
def test_quantize(family, kept, device):
    model = tiny_model(family).to(device)
    before = logits(model)
    with accelerate(model, quantize="fp8") as acceleration:
        actual = logits(model)
    assert {name.rpartition(".")[2] for name in acceleration.unquantized} == kept
    torch.testing.assert_close(actual, logits(model), rtol=0, atol=1e-3)
    assert 0 < (actual - before).norm() < 0.5 * before.norm()


def in_block_fp8(model):
    """A copy of `model` as it loads from a checkpoint in block fp8. `model` itself is rounded."""
    quantized, floats = copy.deepcopy(model), dict(model.named_parameters())
    finegrained_fp8.replace_with_fp8_linear(
        quantized, ["lm_head"], transformers.FineGrainedFP8Config(), pre_quantized=True
    )
    state, generator = copy.deepcopy(model.state_dict()), torch.Generator().manual_seed(0)
    for name, weight in floats.items():
        if (scales := quantized.state_dict().get(f"{name}_scale_inv")) is not None:
            scales = 2.0 ** torch.randint(-8, -4, scales.shape, generator=generator)
            spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            state |= {name: codes, f"{name}_scale_inv": scales}
            weight.copy_(codes.float() * spread)
    quantized.load_state_dict(state, assign=True)
    return quantized


def test_block_fp8(device):
    everyone = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 2}
    floats = tiny_model("deepseek_v3", moe_intermediate_size=128, **everyone).bfloat16()
    model = in_block_fp8(floats).to(device)
    counts = str(accelerate(model))
    assert "16 fp8 linear" in counts
    assert "1 fp8 experts" in counts
    # Each product rounds its input to three bits, and a wrong scale is off by twice or more.
    expected = logits(floats.float().to(device))
    assert (logits(model) - expected).norm() < 0.15 * expected.norm()
    run = operators_run(model, padded_batch(device))
    assert {"infini::cutlass_scaled_mm", "infini::fused_experts"} <= run
