"""Latent attention, in a DeepSeek-V3 with the real one's head sizes."""

import numpy as np
import pytest

from tests.plugin import drafts, engine

pytestmark = pytest.mark.slow

DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,
    "initializer_range": 0.05,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 0.7,
        "mscale_all_dim": 1.0,
    },
}
_TOKENS = np.random.default_rng(1).integers(0, engine.VOCABULARY, (10, 200)).tolist()
_PREFIX = 176
# Over 128 queries get expanded keys. In the second round, seven prompts do so in one step, with
# more cached tokens than a chunk holds. The eighth is cut short, and its rest joins their decodes.
ROUNDS = [
    [_TOKENS[0], _TOKENS[1][:3], _TOKENS[1][3:53], _TOKENS[1][53:54], _TOKENS[1][60:]],
    [_TOKENS[0][:_PREFIX] + tokens[:130] for tokens in _TOKENS[2:]],
]
OPTIONS = {"rounds": ROUNDS, "max_num_batched_tokens": 960, "block_size": 16}


def save(folder, **config):
    return engine.save(folder, "deepseek_v3", **DEEPSEEK | config)


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_logits(tmp_path, is_eager):
    run = engine.compare(tmp_path, save(tmp_path), enforce_eager=is_eager, **OPTIONS)
    assert run.answers[-1].cached_tokens == _PREFIX
    assert "latent attention" in engine.our_parts(run.report)


def test_chunked_prompts_and_queries_projected_in_one_step(tmp_path):
    model = save(tmp_path, q_lora_rank=None, rope_parameters={"rope_type": "default"})
    options = {"max_num_batched_tokens": 140, "enable_prefix_caching": False}
    run = engine.submit(engine.answer, tmp_path, enforce_eager=True, **options).result()
    engine.assert_like_transformers(run, model)


@pytest.mark.parametrize("cache, tolerance", [("fp8", 0.1), ("fp8_e5m2", 0.2)])
def test_fp8_cache(tmp_path, cache, tolerance):
    """The formats round to 1 part in 16 and in 8."""
    model = save(tmp_path)
    options = OPTIONS | {"kv_cache_dtype": cache, "enforce_eager": True}
    run = engine.submit(engine.answer, tmp_path, **options).result()
    engine.assert_like_transformers(run, model, tolerance)


def test_speculation(tmp_path):
    model = save(tmp_path)
    engine.assert_like_transformers(drafts.run(tmp_path, enforce_eager=not engine.ON_GPU), model)
