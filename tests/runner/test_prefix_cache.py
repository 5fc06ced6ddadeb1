"""A kept cache gives the tokens of a fresh one, and computes only what it must."""

import itertools

import pytest

from infini.ops.runner.checkpoint import Checkpoint, Sampling
from infini.ops.runner.devices import Ranks, arrays_for, choose_device
from infini.ops.runner.devices.arrays import eager_loop
from infini.ops.runner.devices.torch_arrays import TorchArrays
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights
from infini.ops.runner.prefix_cache import PrefixCache
from tests.support.tiny_models import random_prompt, save, tiny_model

TOKENS = 8
SAMPLING = Sampling(repetition_penalty=1.2, frequency_penalty=0.3)
RECURRENT = "qwen3_5"


class RunningAhead(TorchArrays):
    """As a GPU's graph does, its loop runs a step to prepare, and then one ahead of the reader."""

    def loop(self, step, results):
        step()
        eager = eager_loop(step, results)
        return lambda count: (
            now for now, _ in itertools.pairwise(itertools.chain(eager(count), [None]))
        )


class Chat:
    """Checks each answer against a fresh engine's, and counts the prompt's computed tokens."""

    def __init__(self, folder, device, runs_ahead):
        ranks = Ranks(choose_device(str(device)))
        arrays = RunningAhead(ranks.device) if runs_ahead else arrays_for(ranks)
        self.model = load_weights(Checkpoint(str(folder)), arrays, ranks)
        self.parts = self.model, arrays, ranks
        self.cache = PrefixCache(*self.parts, SAMPLING)
        self.computed, self.passes_left = 0, None
        self._forward, self.model.forward = self.model.forward, self.forward

    def forward(self, step, *rest):
        self._forward(step, *rest)
        self.computed += len(step.tokens) * hasattr(step, "length")
        if self.passes_left is not None:
            self.passes_left -= 1
            if not self.passes_left:
                raise KeyboardInterrupt

    def answer(self, prompt, end_after=None):
        fresh = [step[0] for step in Engine(*self.parts, [prompt], TOKENS, SAMPLING).generate()]
        self.computed, tokens, stopped = 0, [], set()
        for step in self.cache.generate(prompt, TOKENS, stopped=stopped):
            tokens.append(step[0])
            if len(tokens) == end_after:
                stopped.add(0)
        assert tokens == fresh[:end_after]
        assert self.computed == len(prompt) - self.cache.reused
        return tokens


@pytest.fixture(params=["qwen2", "deepseek_v3", RECURRENT, f"{RECURRENT}-ahead"])
def chat(request, device, tmp_path):
    family, _, ahead = request.param.partition("-")
    chat = Chat(save(tiny_model(family), tmp_path), device, runs_ahead=bool(ahead))
    chat.is_recurrent = family == RECURRENT
    return chat


@pytest.mark.parametrize("end_after", [None, 1, 3])
def test_a_growing_conversation_computes_only_its_new_tokens(chat, end_after):
    prompt = random_prompt(20)
    answer = chat.answer(prompt, end_after)
    for length in (1, 40, 2, 150):  # The cache grows three times, and by whole pages.
        prompt = prompt + answer + random_prompt(length, seed=length)
        answer = chat.answer(prompt, end_after)
        assert chat.computed in (length, length + 1)  # The answer's last token may be cached.


def test_a_rewritten_answer_keeps_the_prompt(chat):
    prompt = random_prompt(70)
    for turn in range(3):
        chat.answer(prompt)
        kept = len(prompt) - 2  # As when `<think>` leaves the history.
        prompt = [*prompt[:kept], 260, *random_prompt(30, seed=turn)]
        chat.answer(prompt)
        assert chat.cache.reused == (kept - 14 if chat.is_recurrent else kept)


def test_a_rewritten_start(chat):
    prompt = random_prompt(70)
    chat.answer(prompt)
    chat.answer([*prompt[:5], 260, *prompt[6:]])
    assert chat.cache.reused == (0 if chat.is_recurrent else 5)
    for again in (prompt, prompt, prompt[:60], prompt[:1], prompt):
        chat.answer(again)


@pytest.mark.parametrize("passes", [1, 2, None], ids=["first-pass", "second-pass", "reader"])
def test_an_interrupted_answer_spoils_nothing(chat, passes):
    chat.answer(random_prompt(200, seed=9))  # So that the cache need not grow.
    first = random_prompt(40)
    second = first + chat.answer(first) + random_prompt(30, seed=1)
    chat.passes_left = passes
    with pytest.raises(KeyboardInterrupt):
        for count, _ in enumerate(chat.cache.generate(second, TOKENS)):
            if count == 3:
                raise KeyboardInterrupt
    chat.passes_left = None
    chat.answer(second + random_prompt(5, seed=2))
    assert chat.cache.reused >= len(first) - 16
