"""The runner computes what `transformers` computes."""

import numpy as np
import pytest
import torch
import transformers

from infini.ops._commands.generate import DEFAULT_MODEL
from infini.ops.runner.checkpoint import Checkpoint, Sampling
from infini.ops.runner.devices import Ranks, arrays_for, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights
from tests.support.tiny_models import RUNNER_FAMILIES, random_prompt, save, tiny_model

TOKENS = 32
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def make_engine(model, device, prompts, *, dtype=None, sampling=None, chunk=None):
    ranks = Ranks(choose_device(str(device)))
    arrays = arrays_for(ranks)
    arrays.prefill_chunk = chunk or arrays.prefill_chunk
    weights = load_weights(Checkpoint(str(model)), arrays, ranks, dtype)
    return Engine(weights, arrays, ranks, prompts, TOKENS, sampling or Sampling()), arrays


def generated(engine, **options):
    steps = list(engine.generate(**options))
    return [[step[row] for step in steps if row in step] for row in steps[0]]


def logits_by_step(engine, arrays):
    """`[batch, TOKENS, vocab]`, from steps run one by one."""
    engine.prefill()
    logits = [arrays.read(engine.logits)]
    for _ in range(TOKENS - 1):
        engine.decode_step()
        logits.append(arrays.read(engine.logits))
    return np.stack(logits, axis=1).astype(np.float32)


@torch.no_grad()
def expected_logits(model, prompt, tokens):
    """The logits that chose each of `tokens`. One pass with no cache gives them all."""
    return model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].numpy()


def assert_matches(reference, engine, arrays, prompts):
    tokens, logits = generated(engine), logits_by_step(engine, arrays)
    for row, prompt in enumerate(prompts):
        expected = expected_logits(reference, prompt, tokens[row])
        assert tokens[row] == expected.argmax(-1).tolist()
        assert len(tokens[row]) == TOKENS
        np.testing.assert_allclose(logits[row], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", RUNNER_FAMILIES)
def test_fp32_logits_and_greedy_tokens(family, device, tmp_path):
    reference = tiny_model(family)
    # One token, a decode that crosses a page, and a prompt of several pages and chunks.
    prompts = [random_prompt(length, seed=length) for length in (1, 50, 150)]
    engine, arrays = make_engine(save(reference, tmp_path), device, prompts, chunk=70)
    assert_matches(reference, engine, arrays, prompts)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["llama3", "qwen3", "gemma3", "qwen3_5"])
def test_half_precision_is_as_close_to_fp32_as_transformers_is(family, dtype, device, tmp_path):
    half = tiny_model(family).to(getattr(torch, dtype))
    prompt = random_prompt(100)
    engine, arrays = make_engine(save(half, tmp_path), device, [prompt])
    tokens, logits = generated(engine)[0], logits_by_step(engine, arrays)[0]

    def load(as_dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=as_dtype)
        model.lm_head.register_forward_hook(lambda module, inputs, out: out.float())
        return model

    exact = expected_logits(load("float32"), prompt, tokens)
    theirs = expected_logits(load(dtype), prompt, tokens)
    assert arrays.read(engine.logits).dtype == dtype
    assert np.linalg.norm(logits - exact) < 1.25 * np.linalg.norm(theirs - exact)


@pytest.mark.network
@pytest.mark.parametrize("name", [DEFAULT_MODEL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_real_weights(name):
    question = "What is the capital of France? In 1789,  naïve\n\t北京 <|end_of_role|>"
    text = Checkpoint(name).text()
    prompt = text.encode(question, chat=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    engine, arrays = make_engine(name, "cpu", [prompt], dtype="float32")
    assert_matches(reference, engine, arrays, [prompt])


@pytest.mark.parametrize("penalty", [1.5, 0.8])
def test_repetition_penalty(penalty, device, tmp_path):
    reference, prompts = tiny_model("qwen2"), [random_prompt(n, seed=n) for n in (1, 90)]
    save(reference, tmp_path)
    engine, _ = make_engine(
        tmp_path, device, prompts, sampling=Sampling(repetition_penalty=penalty)
    )
    options = {"max_new_tokens": TOKENS, "do_sample": False, "repetition_penalty": penalty}
    expected = [
        reference.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    assert expected != generated(make_engine(tmp_path, device, prompts)[0])
    assert generated(engine) == expected
    assert generated(engine) == expected, "a second run remembered the first one's tokens"


def test_each_sequence_stops_at_its_own_end_token(device, tmp_path):
    prompts = [random_prompt(5, seed) for seed in (1, 2)]
    engine, _ = make_engine(save(tiny_model("llama3"), tmp_path), device, prompts)
    full = generated(engine)
    ends = {full[0][3], full[1][9]}
    expected = [row[: min(row.index(end) for end in ends if end in row) + 1] for row in full]
    assert len(expected[0]) != len(expected[1])
    assert generated(engine, end_tokens=ends) == expected


def test_sampling_follows_the_seed_and_the_filter(device, tmp_path):
    reference, prompt = tiny_model("llama3"), random_prompt(5)
    save(reference, tmp_path)

    def sample(seed):
        sampling = Sampling(temperature=5.0, top_k=4, seed=seed)
        return generated(make_engine(tmp_path, device, [prompt] * 2, sampling=sampling)[0])

    first, second = sample(seed=1)
    assert first != second
    assert sample(seed=1) == [first, second]
    assert sample(seed=2)[0] != first
    logits = expected_logits(reference, prompt, first)
    places = {int((row > row[token]).sum()) for row, token in zip(logits, first, strict=True)}
    assert places == {0, 1, 2, 3}
