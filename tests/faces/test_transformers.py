"""`accelerate` changes how a `transformers` model runs, and not what it computes."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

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
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    # The second shape compiles again, with symbolic sizes.
    for batch, length in [(3, 30), (2, 17), (3, 5)]:
        logits = compiled(ids[:batch, :length].clone(), use_cache=False).logits
        torch.testing.assert_close(logits, expected[:batch, :length], rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama-biased", "qwen3"])
@torch.no_grad()
def test_a_compiled_step_fills_a_static_cache(family, backend, device):
    model = tiny_model(family, num_hidden_layers=1).to(device)
    ids = padded_batch(device)["input_ids"][:, :8]
    expected = model(ids).logits
    accelerate(model)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    model(ids[:, :5], past_key_values=cache)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for position in range(5, 8):
        logits = compiled(ids[:, position, None].clone(), past_key_values=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, position], rtol=0, atol=1e-3)


@torch.no_grad()
def test_a_compiled_layer_is_direct_calls_unless_a_module_has_a_hook():
    model, ids = tiny_model("llama3"), padded_batch("cpu")["input_ids"]
    hook_output(model.model.layers[1].mlp)
    expected = model(ids).logits
    accelerate(model)
    calls = []

    def record(graph, _):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    logits = torch.compile(model, fullgraph=True, backend=record)(ids, use_cache=False).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
    assert calls.count("infini.silu_and_mul") == 1
    assert calls.count("infini.linear") == 15
    assert calls.count("infini.scaled_dot_product_attention") == 2


def test_reports_and_undoes():
    model, other, batch = tiny_model("qwen3"), tiny_model("qwen3"), padded_batch("cpu")
    stock = operators_run(model, batch)
    acceleration = accelerate(model)
    counts = "2 decoder layer, 2 attention, 15 linear, 9 norm, 2 gated MLP, 1 rotary"
    assert str(acceleration) == f"replaced: {counts}"
    assert acceleration.replaced["model.layers.1.self_attn.k_norm"] == "norm"

    accelerated = operators_run(model, batch)
    ours = [
        "linear",
        "rms_norm",
        "rotary_embedding",
        "scaled_dot_product_attention",
        "silu_and_mul",
    ]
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


def negate_output(module, inputs, out):
    return -out if isinstance(module, torch.nn.Linear) and out.shape[-1] == 200 else None


def hook_output(mlp):
    return mlp.up_proj.register_forward_hook(negate_output)


def hook_input(mlp):
    return mlp.register_forward_pre_hook(lambda module, inputs: -inputs[0])


def hook_every_module(_):
    return torch.nn.modules.module.register_module_forward_hook(negate_output)


def wrap(mlp):
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    return contextlib.nullcontext()


def parametrize(mlp):
    torch.nn.utils.parametrize.register_parametrization(mlp.up_proj, "weight", torch.nn.ReLU())
    return contextlib.nullcontext()


@pytest.mark.parametrize("change", [hook_output, hook_input, hook_every_module, wrap, parametrize])
def test_a_change_after_the_first_call_takes_effect(change):
    stock, model, batch = tiny_model("llama3"), tiny_model("llama3"), padded_batch("cpu")
    with change(stock.model.layers[1].mlp):
        expected = generate(stock, batch)
    accelerate(model)
    assert not torch.equal(generate(model, batch)[0], expected[0])
    with change(model.model.layers[1].mlp):
        assert_same(generate(model, batch), expected)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}],
    ids=["beams", "lookup", "no-cache"],
)
def test_other_ways_to_use_the_cache(options, device):
    model = tiny_model("qwen3").to(device)
    batch = {"input_ids": torch.tensor([random_prompt(5) * 11], device=device)}
    expected = generate(model, batch, **options)
    accelerate(model)
    assert_same(generate(model, batch, **options), expected)


@torch.no_grad()
def test_a_cache_grows_in_place_and_no_earlier_state_changes(device):
    model = tiny_model("llama3").to(device)
    ids = torch.tensor([random_prompt(70, seed) for seed in range(2)], device=device)
    expected = model(ids).logits

    def check_step(cache, position):
        logits = model(ids[:, position, None], past_key_values=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, position], rtol=0, atol=1e-3)

    cache = model(ids[:, :60]).past_key_values
    with accelerate(model):
        addresses = []
        for position in range(60, 67):
            check_step(cache, position)
            addresses.append(cache.layers[0].keys.data_ptr())
        assert len(set(addresses[:4])) == len(set(addresses[4:])) == 1

        twin = copy.copy(cache)
        twin.layers = [copy.copy(layer) for layer in cache.layers]
        check_step(cache, 67)
        model(ids[:, :1], past_key_values=twin)
        check_step(cache, 68)

        held = cache.layers[1].values
        before = held.clone()
        cache.crop(-2)
        model(ids[:, :1], past_key_values=cache)
        assert torch.equal(held, before)
        cache.crop(-1)
        check_step(cache, 67)
        with pytest.raises(ValueError, match=r"shape \[1, 3, 68, 64\].*got \[2, 3, 68, 64\]"):
            model(ids[:1, :1], past_key_values=cache)
    check_step(cache, 68)


@torch.no_grad()
def test_state_dict_and_hidden_states_are_unchanged():
    model, ids = tiny_model("llama-biased"), padded_batch("cpu")["input_ids"]
    state = copy.deepcopy(model.state_dict())
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    expected = copy.deepcopy(model)(ids, output_hidden_states=True).hidden_states
    accelerate(model)
    model(ids)
    actual = model(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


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
    with pytest.raises(ValueError, match="must be a transformers model, got Linear"):
        accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="float64"):
        accelerate(tiny_model("llama3").double())


def test_a_tracer_sees_the_layers():
    model = tiny_model("llama3")
    accelerate(model)
    layer, rope = model.model.layers[0], model.model.rotary_emb
    first, second = torch.randn(2, 1, 5, model.config.hidden_size)

    def run(x):
        return layer(x, position_embeddings=rope(x, torch.arange(5)[None]))

    with torch.no_grad():
        torch.testing.assert_close(make_fx(run)(first)(second), run(second))
