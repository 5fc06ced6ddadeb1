"""The attention name "infini" gives any model its eager result, or raises."""

import copy

import pytest
import torch
import transformers

import infini.ops.transformers  # noqa: F401  (Registers the name.)
from infini import ops
from infini.ops import _core
from tests.support.tiny_models import random_prompt

SHAPE = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
DECODER = SHAPE | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}
DECODERS = {
    "gemma2": DECODER | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
PEGASUS = {"vocab_size": 256, "d_model": 32, "block_size": 4, "num_global_tokens": 2}
for side in ("encoder", "decoder"):
    PEGASUS |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 16}
T5 = {"vocab_size": 256, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1}
OTHERS = {
    "bert": SHAPE,
    # A position bias.
    "t5": T5,
    # An encoder without `is_causal`, and decoders whose `is_causal` is false.
    "splinter": SHAPE,
    "pegasus_x": PEGASUS,
    "umt5": T5,
    # It makes a mask of its own from the one that it gets.
    "doge": SHAPE,
}
IDS = torch.tensor([random_prompt(12, seed) for seed in range(2)])


def twins(auto, model_type, options, device):
    """A model with eager attention and one with ours, on the same random weights."""
    config = transformers.AutoConfig.for_model(model_type, **options)
    eager, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", "infini")
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in eager.named_parameters():
        parameter.data.normal_(float("norm" in name.lower()), 0.2, generator=generator)
    ours.load_state_dict(eager.state_dict())
    return eager.to(device), ours.to(device)


def decoders(model_type, device):
    return twins(transformers.AutoModelForCausalLM, model_type, DECODERS[model_type], device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("model_type", DECODERS)
def test_soft_cap_and_sinks_within_the_window_and_past_it(model_type, padding, cache, device):
    ids = IDS[:, :5].to(device)
    mask = torch.arange(5, device=device) >= torch.tensor([[0], [padding]], device=device)
    expected, actual = (
        model.generate(
            ids,
            attention_mask=mask.long(),
            max_new_tokens=6,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for model in decoders(model_type, device)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("model_type", DECODERS)
def test_soft_cap_and_sinks_run_on_our_kernels_and_give_their_weights(model_type, device):
    eager, ours = decoders(model_type, device)
    ids = IDS.to(device)
    assert_close(ours(ids).logits, eager(ids).logits)
    assert _core.kernels_run_by(lambda: ours(ids))
    expected, actual = (model(ids, output_attentions=True).attentions for model in (eager, ours))
    assert len(expected) == 2
    assert_close(actual, expected)


@torch.no_grad()
def test_compiles_as_one_graph():
    eager, ours = decoders("gemma2", "cpu")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(compiled(IDS, use_cache=False).logits, eager(IDS).logits)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("model_type", OTHERS)
@torch.no_grad()
def test_other_models(model_type, padding, device):
    eager, ours = twins(transformers.AutoModel, model_type, OTHERS[model_type], device)
    mask = torch.arange(12) < torch.tensor([[12], [12 - padding]])
    batch = {"input_ids": IDS.to(device), "attention_mask": mask.long().to(device)}
    if eager.config.is_encoder_decoder:
        batch["decoder_input_ids"] = IDS[:, :5].to(device)
    assert_close(ours(**batch).last_hidden_state, eager(**batch).last_hidden_state)
    assert _core.kernels_run_by(lambda: ours(**batch))


@torch.no_grad()
def test_autocast_converts_the_inputs():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value.bfloat16())
        actual, _ = attend(query, key, value.bfloat16(), is_causal=False)
    torch.testing.assert_close(actual, expected.transpose(1, 2))


def attend(query, key, value, mask=None, **options):
    function = transformers.AttentionInterface()["infini"]
    return function(torch.nn.Module(), query, key, value, mask, **options)


@pytest.mark.parametrize("queries", [1, 6])
def test_a_window_without_a_mask(queries):
    values = torch.arange(6.0).view(1, 1, 6, 1)
    out, _ = attend(torch.zeros(1, 1, queries, 1), values, values, sliding_window=3)
    assert_close(out.flatten(), torch.tensor([0, 0.5, 1, 2, 3, 4])[-queries:])


@pytest.mark.parametrize(
    "mask", [None, torch.ones(1, 1, 1, 2, dtype=torch.bool)], ids=["none", "all"]
)
def test_a_sink_is_neither_scaled_nor_capped(mask, device):
    query = torch.zeros(1, 1, 1, 8, device=device)
    value = torch.tensor([10.0, 20.0], device=device).view(1, 1, 2, 1).repeat(1, 1, 1, 8)
    options = {"scaling": 3.0, "softcap": 0.1, "s_aux": torch.tensor([2.0], device=device).log()}
    out, _ = attend(query, value, value, mask if mask is None else mask.to(device), **options)
    assert_close(out, torch.full_like(query, 7.5))


@pytest.mark.parametrize("name", ["indices", "block_indices", "cu_seq_lens_q", "head_mask"])
def test_refuses_an_argument_that_it_cannot_honour(name):
    x = torch.ones(1, 1, 4, 8)
    assert_close(attend(x, x, x, **{name: None})[0], x.transpose(1, 2))
    with pytest.raises(ops.UnsupportedError, match=name):
        attend(x, x, x, **{name: torch.tensor([0, 2, 4])})
