"""Dense models: attention, cache writes, norms, rotary embedding, activations and products."""

import pytest

from tests.plugin import engine

pytestmark = pytest.mark.slow

PARTS = ("attention", "cache writes", "norms", "rotary embedding", "activations", "dense products")
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE},
    "qwen3": {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(tmp_path, family, is_eager):
    model = engine.save(tmp_path, family, **FAMILIES[family])
    run = engine.compare(tmp_path, model, enforce_eager=is_eager)
    assert run.answers[-1].cached_tokens >= 128
    assert all(part in run.report.partition("vLLM runs")[0] for part in PARTS)
