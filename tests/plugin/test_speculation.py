"""Speculative decoding changes no greedy token and no probability, and its drafts are accepted."""

import copy
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.plugin import engine
from tests.support.sampling import assert_fits

pytestmark = pytest.mark.slow

NUM_DRAFTS, LENGTH, TEMPERATURE = 3, 40, 0.3
PROMPTS = engine.ROUNDS[0]
# Each is tried with each prompt.
SEEDED = [
    {"temperature": 0.2, "top_k": 5, "seed": 1},
    {"temperature": 0.3, "top_p": 0.6, "seed": 2, "presence_penalty": 0.1},
    {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.02},
]


class Run(NamedTuple):
    greedy: list
    greedy_accepted: int
    drawn: list
    drawn_accepted: int
    seeded: list
    logprobs: list


def speculate(folder, speculation, **options):
    from vllm import SamplingParams

    llm = engine.start(
        folder,
        speculative_config=speculation and speculation | {"num_speculative_tokens": NUM_DRAFTS},
        enforce_eager=not engine.ON_GPU,
        disable_log_stats=False,
        **{"logprobs_mode": "raw_logprobs"} | options,
    )

    def accepted():
        name = "vllm:spec_decode_num_accepted_tokens"
        return sum(metric.value for metric in llm.get_metrics() if metric.name == name)

    def generate(*requests):
        common = {"max_tokens": LENGTH, "ignore_eos": True, "detokenize": False}
        settings = [SamplingParams(**common, **request) for request in requests for _ in PROMPTS]
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS] * len(requests)
        return [output.outputs[0] for output in llm.generate(prompts, settings, use_tqdm=False)]

    greedy, greedy_accepted = generate({"temperature": 0}), accepted()
    drawn = generate(*[{"temperature": TEMPERATURE}] * 10)
    drawn_accepted = accepted() - greedy_accepted
    seeded = generate(*[request | {"logprobs": 2} for request in SEEDED])
    return Run(
        greedy=[list(answer.token_ids) for answer in greedy],
        greedy_accepted=greedy_accepted,
        drawn=[list(answer.token_ids) for answer in drawn],
        drawn_accepted=drawn_accepted,
        seeded=[list(answer.token_ids) for answer in seeded],
        logprobs=[
            [entries[token].logprob for token, entries in zip(a.token_ids, a.logprobs, strict=True)]
            for a in seeded
        ],
    )


def save_target(folder):
    """The last token alone decides about half of its choices, so that drafters have a chance."""
    model = engine.save(folder, "llama")
    model.model.embed_tokens.weight.data *= 64
    model.save_pretrained(folder)
    return model


def save_draft_model(folder, target):
    draft = copy.deepcopy(target)
    draft.lm_head.weight.data += 0.01 * torch.randn_like(draft.lm_head.weight)
    draft.save_pretrained(folder)
    return lambda tokens: draft(tokens[None]).logits[0]


def save_eagle(folder, target):
    """Its layer adds nothing, so it predicts from the last token's embedding."""
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    config.save_pretrained(folder)
    norm, embedding = target.model.norm.weight, target.model.embed_tokens
    weights = {
        f"layers.0.{name}": torch.zeros_like(weight)
        for name, weight in target.model.layers[0].named_parameters()
        if not name.startswith("input_layernorm")
    }
    weights["fc.weight"] = torch.cat([norm.diag(), 0 * norm.diag()], dim=1).detach() / 4
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return lambda tokens: target.lm_head(norm * embedding(tokens))


@torch.no_grad()
def logits_along(predict, prompt, answer):
    return predict(torch.tensor(prompt + answer[:-1]))[len(prompt) - 1 :].double()


def accepted_at_least(predict, answers):
    """The drafts that `predict` gets right. An answer's last step may keep more than it shows."""
    total = 0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        is_right = logits_along(predict, prompt, answer).argmax(1) == torch.tensor(answer)
        place = 1
        while place < len(answer):
            kept = int(is_right[place : place + NUM_DRAFTS].cumprod(0).sum())
            total, place = total + kept, place + kept + 1
    return total


def assert_follows(run, target):
    def predict(tokens):
        return target(tokens[None]).logits[0]

    for prompt, answer in zip(PROMPTS, run.greedy, strict=True):
        logits = logits_along(predict, prompt, answer)
        shortfall = logits.amax(1) - logits[range(LENGTH), answer]
        assert shortfall.max() <= (0.1 if engine.ON_GPU else 0)

    # The mass of the likelier tokens and a random part of the drawn one's own is uniform.
    quantiles = []
    for prompt, answer in zip(PROMPTS * 10, run.drawn, strict=True):
        masses = (logits_along(predict, prompt, answer) / TEMPERATURE).softmax(1)
        own = masses[range(LENGTH), answer]
        quantiles.append((masses * (masses > own[:, None])).sum(1) + own * torch.rand(LENGTH))
    assert_fits((torch.cat(quantiles) * 8).long().clamp(max=7), np.full(8, 1 / 8))
    assert run.greedy_accepted > 0
    assert run.drawn_accepted > 0

    for prompt, answer, logprobs in zip(PROMPTS * 3, run.seeded, run.logprobs, strict=True):
        expected = logits_along(predict, prompt, answer).log_softmax(1)[range(LENGTH), answer]
        np.testing.assert_allclose(logprobs, expected, atol=0.1 if engine.ON_GPU else 1e-4)


def test_ngram(tmp_path):
    target = save_target(tmp_path)
    speculation = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    assert_follows(engine.submit(speculate, tmp_path, speculation).result(), target)


@pytest.mark.parametrize(
    "method, save_drafter, drafts",
    [
        ("draft_model", save_draft_model, "greedy"),
        ("draft_model", save_draft_model, "probabilistic"),
        ("eagle", save_eagle, "greedy"),
    ],
    ids=["draft_model", "drawn_drafts", "eagle"],
)
def test_drafter(tmp_path, method, save_drafter, drafts):
    target = save_target(tmp_path / "target")
    predict = save_drafter(tmp_path / "draft", target)
    speculation = {
        "method": method,
        "model": str(tmp_path / "draft"),
        "draft_sample_method": drafts,
    }
    run = engine.submit(speculate, tmp_path / "target", speculation).result()
    assert_follows(run, target)

    expected = accepted_at_least(predict, run.greedy)
    assert 20 < expected < 0.7 * LENGTH * len(PROMPTS)  # Many are kept, and some are not.
    if engine.ON_GPU:  # In bf16 the drafter breaks some near ties the other way.
        assert run.greedy_accepted > 0.8 * expected
    else:
        assert expected <= run.greedy_accepted <= expected + NUM_DRAFTS * len(PROMPTS)


on_cpu = pytest.mark.skipif(engine.ON_GPU, reason="a GPU has vLLM's own verification")


@on_cpu
def test_drafts_change_no_token_of_a_seed(tmp_path):
    save_draft_model(tmp_path / "draft", save_target(tmp_path / "target"))
    speculation = {"method": "draft_model", "model": str(tmp_path / "draft")}
    run, plain = (
        engine.submit(
            speculate, tmp_path / "target", x, logprobs_mode="processed_logprobs"
        ).result()
        for x in (speculation, None)
    )
    assert run.seeded == plain.seeded
    np.testing.assert_allclose(run.logprobs, plain.logprobs, atol=1e-4)


@on_cpu
@pytest.mark.parametrize(
    "speculation, named",
    [
        ({"method": "ngram_gpu"}, "method='ngram_gpu'"),
        (
            {"method": "ngram", "rejection_sample_method": "block"},
            "rejection_sample_method='block'",
        ),
    ],
)
def test_refuses_what_needs_a_gpu(tmp_path, speculation, named):
    save_target(tmp_path)
    with pytest.raises(RuntimeError, match=f"speculative decoding with {named} needs a GPU"):
        engine.submit(speculate, tmp_path, speculation).result()


def inputs_of_a_parallel_drafter():
    tokens, positions, new_rows, hidden_state_rows = (torch.full((n,), -9) for n in (8, 8, 4, 6))
    is_rejected, is_masked = torch.ones(2, 8, dtype=torch.bool)
    outputs = tokens, positions, is_rejected, is_masked, new_rows, hidden_state_rows
    # The first request has rows 0 to 3, of which the last two were rejected.
    target = map(torch.tensor, ([10, 11, 12, 13, 20, 21], [5, 6, 7, 8, 0, 1], [14, 22]))
    bounds = map(torch.tensor, ([0, 4, 6], [1, 5]))
    expand = torch.ops._C.copy_and_expand_eagle_inputs_kernel_impl
    expand(*target, *outputs, *bounds, 0, 99, 6, 2, True)
    return [output.tolist() for output in outputs]


@on_cpu
def test_inputs_of_a_parallel_drafter():
    assert engine.submit(inputs_of_a_parallel_drafter).result() == [
        [11, 14, 99, 0, 0, 21, 22, 99],
        [5, 6, 7, 0, 0, 0, 1, 2],
        [0, 0, 0, 1, 1, 0, 0, 0],
        [0, 0, 1, 0, 0, 0, 0, 1],
        [1, 2, 6, 7],
        [0, 1, 2, 3, 5, 6],
    ]
