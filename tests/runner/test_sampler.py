"""The settings of `generation_config.json` give what `generate` of `transformers` gives."""

import numpy as np
import pytest
import torch
import transformers

from infini.ops.runner.checkpoint import Checkpoint, Sampling
from infini.ops.runner.devices import Ranks, arrays_for, choose_device, upload
from infini.ops.runner.sampler import Sampler
from tests.runner.support import edit
from tests.runner.test_against_transformers import TOKENS, expected_logits, generated, make_engine
from tests.support.tiny_models import random_prompt, tiny_model

PROMPTS = [random_prompt(length, seed=length) for length in (3, 12)]


@pytest.fixture(scope="module")
def reference():
    return tiny_model("llama3")


def advise(folder, **settings):
    """Writes the settings, and returns them as we read them and as `transformers` does."""
    edit(folder / "generation_config.json", **settings)
    ours = Checkpoint(str(folder)).generation.sampling(None, None, None, None, seed=5)
    return ours, transformers.GenerationConfig.from_pretrained(folder)


def answers(reference, **options):
    return [
        reference.generate(torch.tensor([p]), max_new_tokens=TOKENS, **options)[
            0, len(p) :
        ].tolist()
        for p in PROMPTS
    ]


@pytest.fixture(scope="module")
def plain(reference):
    return answers(reference)


# Each is made from the tokens of the two plain answers, so that it changes them.
RULES = {
    "suppress": lambda a, b: {"suppress_tokens": [a[0], b[4], 9999]},
    "begin": lambda a, b: {"begin_suppress_tokens": [a[0], b[0], b[1]]},
    "bad-words": lambda a, b: {"bad_words_ids": [[a[2]], [b[5]]], "eos_token_id": b[5]},
    "bias": lambda a, b: {
        "sequence_bias": [[[a[1]], -9.0], [[7], 4.0]],
        "repetition_penalty": 1.3,
    },
    "min-new": lambda a, b: {"min_new_tokens": 4, "min_length": 30, "eos_token_id": [a[3], b[4]]},
    "min-length": lambda a, b: {"min_length": 7, "eos_token_id": [a[3], b[0]]},
}


@pytest.mark.parametrize("rule", RULES)
def test_greedy_tokens(reference, plain, folder, device, rule):
    sampling, theirs = advise(folder, **RULES[rule](*plain))
    ends = Checkpoint(str(folder)).generation.end_tokens
    expected = answers(reference, generation_config=theirs)
    assert expected != generated(make_engine(folder, device, PROMPTS)[0], end_tokens=ends)
    engine, _ = make_engine(folder, device, PROMPTS, sampling=sampling)
    assert generated(engine, end_tokens=ends) == expected
    assert generated(engine, end_tokens=ends) == expected, "the second run remembered the first"


@pytest.mark.parametrize("penalties", [(1, 0.3, 0), (1, 0, 0.5), (1.2, -0.6, 1.5)], ids=str)
def test_frequency_and_presence_count_only_the_answer(reference, plain, folder, device, penalties):
    repetition, frequency, presence = penalties
    sampling = Sampling(
        repetition_penalty=repetition, frequency_penalty=frequency, presence_penalty=presence
    )
    # The last prompt is full of likely tokens, which must not count as the answer's.
    prompts = [*PROMPTS, PROMPTS[0] + plain[0]]
    ours = generated(make_engine(folder, device, prompts, sampling=sampling)[0])
    assert ours[:2] != plain
    for prompt, tokens in zip(prompts, ours, strict=True):
        for step, logits in enumerate(expected_logits(reference, prompt, tokens)):
            seen = [*{*prompt, *tokens[:step]}]
            logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
            counts = np.bincount(np.array(tokens[:step], int), minlength=len(logits))
            assert tokens[step] == (logits - frequency * counts - presence * (counts > 0)).argmax()


FILTERS = [
    {"min_p": 0.2, "top_k": 0},
    {"min_p": 0.1, "top_k": 8, "temperature": 0.7},
    # With min-p first, top-p would keep fewer tokens in these two.
    {"min_p": 0.25, "top_k": 0, "top_p": 0.7},
    {"min_p": 0.2, "top_k": 40, "top_p": 0.6, "temperature": 1.3, "repetition_penalty": 1.4},
]


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_min_p_draws_from_their_distribution(reference, folder, device, settings):
    draws = 3000
    sampling, theirs = advise(folder, do_sample=True, **settings)
    step = reference.generate(
        torch.tensor([PROMPTS[1]]),
        generation_config=theirs,
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = step.scores[0][0].softmax(0).numpy()

    arrays = arrays_for(Ranks(choose_device(str(device))))
    sampler = Sampler(arrays, [PROMPTS[1]] * draws, len(expected), sampling)
    logits = upload(arrays, step.logits[0].repeat(draws, 1).numpy(), "float32")
    tokens = arrays.zeros((draws,), "int32")
    sampler(logits, arrays.zeros((1,), "int64"), tokens, is_first=True)
    shares = np.bincount(arrays.read(tokens), minlength=len(expected)) / draws
    assert 1 < np.count_nonzero(expected) < 50
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected / draws)).all()
    assert ((shares > 0) == (expected > 0)).all()


def test_min_p_after_top_p_at_every_step(reference, folder, device):
    sampling, _ = advise(folder, do_sample=True, min_p=0.3, top_p=0.2)
    ours = generated(make_engine(folder, device, PROMPTS, sampling=sampling)[0])
    for prompt, tokens in zip(PROMPTS, ours, strict=True):
        logits = torch.from_numpy(expected_logits(reference, prompt, tokens))
        kept = transformers.MinPLogitsWarper(0.3)(
            None, transformers.TopPLogitsWarper(0.2)(None, logits)
        )
        assert kept[range(TOKENS), tokens].isfinite().all()
        assert tokens != logits.argmax(1).tolist()


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("min_p", 1.5, "from 0 to 1"),
        ("stop_strings", [""], "not empty"),
        ("stop_strings", 3, "list of strings"),
        ("suppress_tokens", ["a"], "token id"),
        ("bad_words_ids", [5], "lists of token ids"),
        ("bad_words_ids", 5, "a list"),
        ("sequence_bias", [[[5, 6], 1.0]], "several tokens"),
        ("sequence_bias", [[[5], float("nan")]], "NaN"),
        ("sequence_bias", [[[263], 1.0]], "token 263"),
        ("min_new_tokens", -1, "got -1"),
    ],
)
def test_bad_setting(folder, assert_refused, key, value, word):
    edit(folder / "generation_config.json", do_sample=True, **{key: value})
    assert_refused(folder, key, word, flags=["--raw"])
