"""The gated delta rule, in models where it alternates with attention."""

import pytest
import transformers

import tests.support.tiny_models  # noqa: F401  (It keeps `transformers` from using FLA.)
from tests.plugin import drafts, engine

pytestmark = pytest.mark.slow

# vLLM makes a page of attention as large as a state. Wide heads keep it under a prompt's length.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.04,
}
OPTIONS = {"block_size": 16, "additional_config": {"gdn_prefill_backend": "triton"}}
TEXT_ONLY = OPTIONS | {"language_model_only": True, "mm_encoder_attn_backend": "TORCH_SDPA"}


def _with_long_memory(model):
    """The usual decay forgets a state within a few tokens, and with it any mistake."""
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.normal_(-2, 0.5)
        elif name.endswith("conv1d.weight"):
            parameter.data.normal_(0, 0.5)
    return model


def save_qwen3_5(folder):
    """vLLM knows it only with its vision tower."""
    rope = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "rope_type": "default"}
    config = transformers.Qwen3_5Config(
        text_config=engine.TINY | HYBRID | {"rope_parameters": rope, "mamba_ssm_dtype": "float32"},
        vision_config={"depth": 1, "hidden_size": 64, "num_heads": 2, "intermediate_size": 64}
        | {"out_hidden_size": engine.TINY["hidden_size"], "num_position_embeddings": 16},
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    return engine.save_model(folder, _with_long_memory(model))


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_logits(tmp_path, is_eager):
    options = TEXT_ONLY | {"enforce_eager": is_eager, "enable_prefix_caching": True}
    run = engine.compare(tmp_path, save_qwen3_5(tmp_path), **options)
    assert run.answers[-1].cached_tokens >= 128
    assert "delta rule" in engine.our_parts(run.report)


def test_a_prompt_of_one_token_does_not_inherit_a_state(tmp_path):
    """There are so few blocks that each is used again."""
    model = save_qwen3_5(tmp_path)
    rounds = [[prompt] for prompt in engine.ROUNDS[0][2:]] * 6
    options = {"num_gpu_blocks_override": 10, "max_model_len": 96, "enforce_eager": True}
    run = engine.submit(engine.answer, tmp_path, rounds, **TEXT_ONLY, **options).result()
    engine.assert_like_transformers(run, model)


def test_speculation(tmp_path):
    model = save_qwen3_5(tmp_path)
    options = {"enforce_eager": not engine.ON_GPU, "enable_prefix_caching": engine.ON_GPU}
    engine.assert_like_transformers(drafts.run(tmp_path, **TEXT_ONLY, **options), model)


@pytest.mark.skipif(engine.ON_GPU, reason="a GPU has both")
def test_speculation_with_prefix_caching_is_refused(tmp_path):
    save_qwen3_5(tmp_path)
    with pytest.raises(RuntimeError, match="speculative decoding with prefix caching needs a GPU"):
        drafts.run(tmp_path, enable_prefix_caching=True, **TEXT_ONLY)


def test_qwen3_next(tmp_path):
    """It interleaves the projections. Every token goes to both experts, so no tie can matter."""
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": [0, 1]}
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    config = transformers.Qwen3NextConfig(**engine.TINY | HYBRID | experts | sizes)
    model = _with_long_memory(transformers.Qwen3NextForCausalLM(config))
    engine.compare(tmp_path, engine.save_model(tmp_path, model), enforce_eager=True, **OPTIONS)


@engine.two_ranks
def test_two_ranks(tmp_path):
    options = TEXT_ONLY | {"tensor_parallel_size": 2, "enforce_eager": True}
    engine.compare(tmp_path, save_qwen3_5(tmp_path), **options)


def test_a_state_that_we_lack(tmp_path):
    save_qwen3_5(tmp_path)
    options = TEXT_ONLY | {"mamba_cache_dtype": "float16", "enforce_eager": True}
    future = engine.submit(engine.answer, tmp_path, **options)
    if engine.ON_GPU:
        assert "delta rule (a torch.float16 convolution state" in future.result().report
    else:
        with pytest.raises(RuntimeError, match=r"no delta rule with a torch\.float16 convolution"):
            future.result()
