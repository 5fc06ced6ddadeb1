"""`accelerate` changes how a `transformers` model runs, and not what it computes."""

import copy

import pytest
import torch
import transformers

from infini.ops.transformers import accelerate
from tests.support.tiny_models import FAMILIES, random_prompt, tiny_model


def padded_batch(device, side="left"):
    ids = torch.tensor([random_prompt(30, seed) for seed in range(3)])
    mask = torch.arange(30) < torch.tensor([[30], [17], [2]])
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, batch, **options):
    output = model.generate(
        **batch,
        max_new_tokens=16,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits)


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-3)


def operators_run(model, batch):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.no_grad(), torch.profiler.profile(activities=activities) as profile:
        model(**batch)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_is_unchanged(family, device):
    model = tiny_model(family).to(device)
    single = {"input_ids": torch.tensor([random_prompt(12)], device=device)}
    batches = [single, padded_batch(device), padded_batch(device, "right")]
    expected = [generate(model, batch) for batch in batches]
    assert not accelerate(model).skipped
    for batch, before in zip(batches, expected, strict=True):
        assert_same(generate(model, batch), before)


@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_static_cache(family, device):
    model = tiny_model(family).to(device)
    single = {"input_ids": torch.tensor([random_prompt(12)], device=device)}
    for batch in (single, padded_batch(device)):
        expected = generate(model, batch)
        with accelerate(model):
            actual = generate(model, batch, cache_implementation="static", disable_compile=True)
        assert_same(actual, expected)


def test_rope_type_that_scales_attention(device):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = tiny_model("qwen2", rope_parameters=yarn).to(device)
    expected = generate(model, padded_batch(device))
    accelerate(model)
    assert_same(generate(model, padded_batch(device)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_half_precision_loses_no_more_than_before(dtype, device):
    model = tiny_model("qwen3").to(device, dtype)
    ids = padded_batch(device)["input_ids"]
    exact = copy.deepcopy(model).float()(ids).logits
    before = model(ids).logits
    accelerate(model)
    assert (model(ids).logits - exact).norm() < 1.25 * (before - exact).norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.no_grad()
def test_compiles_as_one_graph(backend, device):
    model = tiny_model("qwen3", num_hidden_layers=1).to(device)
    ids = padded_batch(device)["input_ids"]
    expected = model(ids).logits
    accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, expected, rtol=0, atol=1e-3)


def test_reports_and_undoes():
    model, other, batch = tiny_model("qwen3"), tiny_model("qwen3"), padded_batch("cpu")
    stock = operators_run(model, batch)
    acceleration = accelerate(model)
    assert str(acceleration) == "replaced: 2 attention, 15 linear, 9 norm, 2 gated MLP, 1 rotary"
    assert acceleration.replaced["model.layers.1.self_attn.k_norm"] == "norm"

    accelerated = operators_run(model, batch)
    ours = ["linear", "rms_norm", "rotary_embedding", "scaled_dot_product_attention", "silu"]
    assert {f"infini::{name}" for name in ours} <= accelerated
    theirs = {"aten::linear", "aten::rsqrt", "aten::silu", "aten::scaled_dot_product_attention"}
    assert theirs <= stock - accelerated
    assert operators_run(other, batch) == stock
    with pytest.raises(ValueError, match="already accelerated"):
        accelerate(model)

    acceleration.undo()
    acceleration.undo()
    assert operators_run(model, batch) == stock


class Doubled(torch.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_adapters_hooks_and_patches_keep_working():
    model, batch = tiny_model("llama3"), padded_batch("cpu")
    first, second = model.model.layers
    first.mlp.gate_proj.__class__ = Doubled
    second.self_attn.v_proj.register_forward_hook(lambda module, inputs, out: -out)
    second.self_attn.forward = second.self_attn.forward
    expected = generate(model, batch)
    acceleration = accelerate(model)
    assert_same(generate(model, batch), expected)
    assert "Doubled" in acceleration.skipped["model.layers.0.mlp.gate_proj"]
    assert "model.rotary_emb" in acceleration.skipped


def test_a_copy_runs_on_its_own_weights():
    model, batch = tiny_model("llama3"), padded_batch("cpu")
    accelerate(model)
    twin = copy.deepcopy(model)
    expected = generate(model, batch)
    model.model.norm.weight.data.zero_()
    assert_same(generate(twin, batch), expected)


def test_forward_works_with_gradients_on_and_backward_raises():
    model, ids = tiny_model("qwen3"), padded_batch("cpu")["input_ids"]
    expected = model(ids, labels=ids).loss
    accelerate(model)
    loss = model(ids, labels=ids).loss
    torch.testing.assert_close(loss, expected)
    with pytest.raises(RuntimeError, match="inference"):
        loss.backward()


def test_refuses_what_it_cannot_run():
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8))
    with pytest.raises(ValueError, match=r"llama.*got gpt2"):
        accelerate(gpt2)
    with pytest.raises(ValueError, match="float64"):
        accelerate(tiny_model("llama3").double())
