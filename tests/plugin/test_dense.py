"""Dense models: attention, cache writes, norms, rotary embedding, activations and products."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.plugin import engine
from tests.support.tiny_models import LLAMA3_ROPE

pytestmark = pytest.mark.slow

PARTS = ("attention", "cache writes", "norms", "rotary embedding", "activations", "dense products")
LLAMA = {"rope_parameters": LLAMA3_ROPE}
GEMMA = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "config", "is_eager"),
    [
        pytest.param("llama", LLAMA, False, id="llama"),
        pytest.param("qwen3", {"tie_word_embeddings": True}, False, id="qwen3"),
        pytest.param("gemma3_text", GEMMA, False, id="gemma3"),
        pytest.param("qwen2", {}, True, id="qwen2-eager"),
        pytest.param("gemma2", GEMMA | {"attn_logit_softcapping": 1.0}, True, id="gemma2-eager"),
    ],
)
def test_logits(tmp_path, family, config, is_eager):
    model = engine.save(tmp_path, family, **config)
    model.set_attn_implementation("eager")  # The default one leaves out a soft cap.
    run = engine.compare(tmp_path, model, enforce_eager=is_eager)
    assert run.answers[-1].cached_tokens >= 128
    assert all(part in engine.our_parts(run.report) for part in PARTS)


def test_alibi(tmp_path):
    model = engine.save(tmp_path, "bloom")
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # As in vLLM's BLOOM.
    run = engine.submit(engine.answer, tmp_path, enforce_eager=True).result()
    engine.assert_like_transformers(run, model)


def test_an_fp8_cache(tmp_path):
    model = engine.save(tmp_path, "llama", **LLAMA)
    run = engine.submit(engine.answer, tmp_path, kv_cache_dtype="fp8").result()
    # e4m3 rounds a key or a value by up to a sixteenth.
    engine.assert_like_transformers(run, model, tolerance=2 / 16)
    with pytest.raises(AssertionError):
        engine.assert_like_transformers(run, model, tolerance=1e-2)


@engine.two_ranks
def test_two_ranks(tmp_path):
    model = engine.save(tmp_path, "qwen3")
    engine.compare(tmp_path, model, tensor_parallel_size=2, enforce_eager=True)


def answer_with_adapter(folder):
    from vllm.lora.request import LoRARequest

    llm = engine.start(folder, enable_lora=True, enforce_eager=True)
    generate, request = llm.generate, LoRARequest("adapter", 1, str(folder / "adapter"))
    llm.generate = lambda *arguments, **more: generate(*arguments, lora_request=request, **more)
    return engine.Run(engine.generate(llm, engine.ROUNDS[0]), "")


def test_a_lora_adapter(tmp_path):
    model = engine.save(tmp_path, "llama")
    targets, rank, factors = ["q_proj", "gate_proj", "down_proj"], 8, {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            a = torch.randn(rank, layer.in_features) / 8
            b = torch.randn(layer.out_features, rank) / 8
            layer.weight.data += b @ a
            factors |= {
                f"base_model.model.{name}.lora_{n}.weight": x for n, x in (("A", a), ("B", b))
            }
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    engine.assert_like_transformers(engine.submit(answer_with_adapter, tmp_path).result(), model)


def embed(name, texts):
    llm = engine.start(
        name, skip_tokenizer_init=False, max_model_len=96, max_logprobs=0, enforce_eager=True
    )
    return [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)]


@pytest.mark.network
def test_an_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A miller had three sons.", "Hello", "The youngest got nothing but the cat. " * 8]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    for text, embedding in zip(texts, engine.submit(embed, name, texts).result(), strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        error = (torch.tensor(embedding) - mean / mean.norm()).norm()
        assert error < (0.05 if engine.ON_GPU else 1e-4)
