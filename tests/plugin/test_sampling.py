"""Sampling in each model runner. An engine is slow to start, so each serves many checks."""

import dataclasses
import json
import os
import re
import traceback
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infini.ops._records.sampling.reference import RESOLUTION, Distribution
from tests.plugin import bigram, engine
from tests.plugin.bigram import spell
from tests.support.sampling import assert_fits

pytestmark = pytest.mark.slow

RUNNERS = ["first", pytest.param("second", marks=pytest.mark.cuda)]
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
PROMPT = spell("dfa")
GREEDY = {"temperature": 0}
DRAWS = [
    {"temperature": 1.0},
    {"temperature": 1.3, "top_k": 4},
    {"temperature": 0.8, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.2, "min_p": 0.2},
    {"temperature": 0.9, "min_p": 0.1, "top_k": 6, "top_p": 0.85},
]
CHANGES = [
    GREEDY | {"repetition_penalty": 2.0},
    GREEDY | {"logit_bias": {spell("c")[0]: 4.0, spell("b")[0]: -2.0}, "frequency_penalty": 1.5},
    GREEDY | {"logit_bias": {spell("a")[0]: 3.0}, "presence_penalty": 1.75},
    GREEDY | {"bad_words": ["cd", "k"]},
    GREEDY | {"min_tokens": 3, "stop_token_ids": spell("bk")},
    {"temperature": 0.5, "allowed_token_ids": spell("abcdefgh"), "top_k": 2},
]
ONLY_ALLOCATE = {"new_empty", "unsqueeze", "slice"}


def generate(llm, requests, prompts=None, **common):
    from vllm import SamplingParams

    common = {"max_tokens": 8, "ignore_eos": True, "detokenize": False} | common
    settings = [SamplingParams(**common | request) for request in requests]
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts or [PROMPT] * len(requests)]
    return llm.generate(prompts, settings, use_tqdm=False)


def tokens_of(outputs):
    return [list(answer.token_ids) for output in outputs for answer in output.outputs]


def sampler_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner.sampler)[0]


def processed(logits, request, answer=()):
    """What vLLM's documentation makes of a row of logits, in float64."""
    logits = logits.clone()
    if allowed := request.get("allowed_token_ids"):
        logits[[token for token in range(len(logits)) if token not in allowed]] = -torch.inf
    for *before, last in map(spell, request.get("bad_words", [])):
        if not before or answer[-len(before) :] == before:
            logits[last] = -torch.inf
    if len(answer) < request.get("min_tokens", 0):
        logits[request["stop_token_ids"]] = -torch.inf
    for token, bias in request.get("logit_bias", {}).items():
        logits[token] += bias
    for token in {*PROMPT, *answer}:
        logits[token] /= request.get("repetition_penalty", 1) ** logits[token].sign()
    for token, count in Counter(answer).items():
        logits[token] -= request.get("frequency_penalty", 0) * count
        logits[token] -= request.get("presence_penalty", 0)
    if temperature := request["temperature"]:
        row = Distribution(logits, temperature, request.get("min_p", 0))
        kept = row.order[: row.kept(request.get("top_k"), request.get("top_p"))]
        logits[np.setdiff1d(np.arange(len(logits)), kept)] = -torch.inf
        logits /= temperature
    return logits


def scores_in(mode, logits, request, answer=()):
    scores = logits if mode.startswith("raw") else processed(logits, request, answer)
    return scores.log_softmax(0) if mode.endswith("logprobs") else scores


def assert_steps_follow(request, steps):
    probabilities = processed(bigram.ROW.double(), request).softmax(0).numpy()
    probabilities[probabilities < RESOLUTION] = 0
    assert_fits(torch.tensor(np.concatenate(steps)), probabilities)


def assert_reports(entries, scores, token, count):
    """`entries` are those of `token` and the `count` best."""
    values = [entry.logprob for entry in entries.values()]
    np.testing.assert_allclose(values, scores[list(entries)], atol=1e-4)
    np.testing.assert_allclose(sorted(values)[::-1][:count], scores.topk(count).values, atol=1e-4)
    ranks = 1 + (scores > scores[token]).sum(), (scores >= scores[token]).sum()
    assert ranks[0] <= entries[token].rank <= ranks[1], (entries[token], ranks)


def check_distributions(llm, table):
    """All the settings share batches, and each alone has the kernel without the others'."""
    requests = [request | {"n": 12} for request in DRAWS]
    together = generate(llm, [*requests, GREEDY], max_tokens=60)
    assert tokens_of(together[-1:])[0][:8] == spell("bcdefghi")
    for request, output in zip(requests, together, strict=False):
        answers = tokens_of([output, *generate(llm, [request], max_tokens=30)])
        assert len(set(map(tuple, answers))) == len(answers)
        assert_steps_follow(request, [bigram.steps(PROMPT, answer) for answer in answers])


def check_seeds(llm, table):
    """A seed gives its tokens in any row, beside any request, and however its prompt is cut."""
    seeds = [0, 1, -5, 2**62 + 3, 77, 78]
    requests = [request | {"seed": seed} for request, seed in zip(DRAWS, seeds, strict=True)]
    prompts = [[9] * length + PROMPT for length in (0, 150, 1, 90, 40, 230)]
    alone = [
        tokens_of(generate(llm, [request], [prompt], max_tokens=40))[0]
        for request, prompt in zip(requests, prompts, strict=True)
    ]
    llm.reset_prefix_cache()
    others = [GREEDY, DRAWS[0] | {"logprobs": 3}, CHANGES[0] | {"max_tokens": 5}]
    crowd = generate(llm, others + requests[::-1], [PROMPT] * 3 + prompts[::-1], max_tokens=40)
    assert tokens_of(crowd[3:])[::-1] == alone

    answers = tokens_of(generate(llm, [requests[0] | {"n": 24}], max_tokens=40))
    assert answers[0] == alone[0]
    assert len(set(map(tuple, answers))) == len(answers)
    assert_steps_follow(requests[0], [bigram.steps(PROMPT, answer) for answer in answers])


def check_logprobs(llm, table):
    requests = [GREEDY, *DRAWS, *CHANGES]
    for mode in MODES:
        with mock.patch.object(sampler_of(llm), "logprobs_mode", mode):
            runs = [(requests, 0), (requests, 25), ([GREEDY, *DRAWS], 25), ([GREEDY], 0)]
            for batch, count in runs:
                for request, output in zip(
                    batch, generate(llm, batch, logprobs=count), strict=True
                ):
                    tokens = tokens_of([output])[0]
                    for i, entries in enumerate(output.outputs[0].logprobs):
                        scores = scores_in(
                            mode, table[[*PROMPT, *tokens][i + 2]], request, tokens[:i]
                        )
                        assert_reports(entries, scores, tokens[i], count)


def check_other_logprobs(llm, table):
    logprobs = table.log_softmax(1)
    (output,) = generate(llm, [GREEDY], prompt_logprobs=2, logprobs=-1, max_tokens=2)
    for before, token, entries in zip(PROMPT, PROMPT[1:], output.prompt_logprobs[1:], strict=False):
        assert_reports(entries, logprobs[before], token, 2)
    assert_reports(output.outputs[0].logprobs[1], logprobs[spell("b")[0]], *spell("c"), len(table))

    (output,) = generate(llm, [GREEDY], logprob_token_ids=[3, 400], logprobs=2, max_tokens=2)
    assert set(output.outputs[0].logprobs[1]) == {*spell("c"), 3, 400}
    assert_reports(output.outputs[0].logprobs[1], logprobs[spell("b")[0]], *spell("c"), 1)


def check_changes_of_logits(llm, table):
    """Alone, each has to turn off the sampler's plain step by itself."""
    for request in CHANGES:
        (tokens,) = tokens_of(generate(llm, [request], max_tokens=12))
        assert tokens != spell("bcdefghijklm")[: len(tokens)], request
        for i, token in enumerate(tokens):
            scores = processed(table[[*PROMPT, *tokens][i + 2]], request, tokens[:i])
            is_right = (
                scores[token].isfinite() if request["temperature"] else token == scores.argmax()
            )
            assert is_right, (request, tokens, i)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def check_greedy_step_is_our_kernel_alone(llm, table):
    sampler_class, steps = type(sampler_of(llm)), []
    call = sampler_class.__call__

    def watched(*args, **kwargs):
        with Operations() as operations:
            steps.append(operations.names)
            return call(*args, **kwargs)

    with mock.patch.object(sampler_class, "__call__", watched):
        assert tokens_of(generate(llm, [GREEDY])) == [spell("bcdefghi")]
    assert steps[-1] <= ONLY_ALLOCATE, steps[-1]


def start(folder, runner="first", **options):
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(runner == "second"))
    options |= {"skip_tokenizer_init": False, "logprobs_mode": "raw_logprobs"}
    return engine.start(folder, enforce_eager=True, max_num_seqs=32, **options)


def failures_in(runner, folder, table):
    llm = start(folder, runner)
    assert type(sampler_of(llm)).__module__.endswith(f"{runner}_runner")
    failures = []
    for check in (value for name, value in globals().copy().items() if name.startswith("check_")):
        try:
            check(llm, torch.from_numpy(table))
        except Exception:
            failures.append(traceback.format_exc())
    return failures


@pytest.mark.parametrize("runner", RUNNERS)
def test_engine(tmp_path, runner):
    table = bigram.save(tmp_path).numpy()
    failures = engine.submit(failures_in, runner, tmp_path, table).result()
    assert not failures, "\n".join(failures)


def texts_with_grammars(runner, folder):
    from vllm.sampling_params import StructuredOutputsParams as Grammar

    backend = {"backend": "xgrammar", "disable_any_whitespace": True}
    llm = start(folder, runner, structured_outputs_config=backend)
    schema = {"type": "object", "properties": {"a": {"enum": [1, 22]}}, "required": ["a"]}
    requests = [
        DRAWS[3] | {"structured_outputs": Grammar(regex="[x-z]{3}-[0-9]{2}")},
        GREEDY | {"max_tokens": 3},
        GREEDY | {"structured_outputs": Grammar(choice=["yes", "no"])},
        DRAWS[0] | {"structured_outputs": Grammar(json=schema | {"additionalProperties": False})},
    ]
    outputs = generate(llm, requests, max_tokens=60, ignore_eos=False, detokenize=True)
    return [output.outputs[0].text for output in outputs]


@pytest.mark.parametrize("runner", RUNNERS)
def test_structured_output(tmp_path, runner):
    bigram.save(tmp_path)
    matched, free, chosen, document = engine.submit(texts_with_grammars, runner, tmp_path).result()
    assert re.fullmatch("[x-z]{3}-[0-9]{2}", matched)
    assert free == "bcd"
    assert chosen in ("yes", "no")
    assert json.loads(document) in ({"a": 1}, {"a": 22})


def steps_with_a_users_processor(folder, request):
    from vllm.v1.sample.logits_processor import LogitsProcessor

    class Floor(LogitsProcessor):
        def __init__(self, *args):
            pass

        def is_argmax_invariant(self):
            return True

        def update_state(self, batch_update):
            pass

        def apply(self, logits):
            return logits.masked_fill_(logits < 3, -torch.inf)

    llm = start(folder, logits_processors=[Floor])
    answers = tokens_of(generate(llm, [GREEDY, request | {"n": 20}], max_tokens=40))
    return [bigram.steps(PROMPT, answer) for answer in answers]


def test_a_users_processor_sees_logits_after_the_temperature(tmp_path):
    bigram.save(tmp_path)
    request = {"temperature": 0.5}
    greedy, *drawn = engine.submit(steps_with_a_users_processor, tmp_path, request).result()
    assert (greedy == 1).all()
    assert_steps_follow(request | {"top_k": int((bigram.ROW >= 1.5).sum())}, drawn)


def run_second_sampler_on_cpu_tensors(mode):
    """Plain decode steps, which need no Triton, and `sample`, which the other steps call."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.states import RequestState

    from infini.ops.vllm._sampling.second_runner import Sampler

    def plain_buffer(size, dtype):
        values = torch.zeros(size, dtype=dtype)
        return mock.Mock(cpu=values, uva=values, np=values.numpy())

    buffer_utils.UvaBuffer = plain_buffer
    cpu, row = torch.device("cpu"), bigram.ROW.double()
    sampler = Sampler(16, len(row), cpu, RequestState(16, 32, 16, 0, len(row), cpu), mode)

    def add(slot, request):
        sampler.add_request(slot, 1, SamplingParams(**request, seed=slot))
        sampler.apply_staged_writes()

    def decode(slots, position):
        batch = InputBatch.make_dummy(len(slots), len(slots), InputBuffers(16, 16, cpu))
        slots = torch.tensor(slots, dtype=torch.int32)
        batch.positions.fill_(position)
        mappings = {"idx_mapping": slots, "expanded_idx_mapping": slots}
        batch = dataclasses.replace(batch, idx_mapping_np=slots.numpy(), **mappings)
        return row.bfloat16().repeat(len(slots), 1), batch

    def drawn(slots, position):
        output = sampler(*decode(slots, position))
        assert output.num_sampled.tolist() == [1] * len(slots)
        assert output.num_rejected.tolist() == [0] * len(slots)
        assert output.sampled_token_ids.dtype == torch.int64
        return output.sampled_token_ids[:, 0].tolist()

    requests = dict(zip([9, 2, 15, 0, 7, 4, 11], [*DRAWS, GREEDY], strict=True))
    for slot, request in requests.items():
        add(slot, request)
    tokens = np.array([drawn(list(requests), position) for position in range(1000)])
    for column, (slot, request) in zip(tokens.T, requests.items(), strict=True):
        assert [drawn([slot], position)[0] for position in range(20)] == column[:20].tolist()
        if request["temperature"]:
            assert_steps_follow(request, [column])
    assert (tokens[:, -1] == row.argmax().item()).all()

    add(11, DRAWS[0])  # The same slot, in the same batch, has another request.
    assert len({drawn([11], position)[0] for position in range(20)}) > 1
    step = decode([11], 0)
    with Operations() as operations:
        sampler(*step)
    assert operations.names <= ONLY_ALLOCATE, operations.names

    for slot, request in requests.items():
        add(slot, request | {"logprobs": 3})
    logits, batch = decode(list(requests), 5)
    if mode == "raw_logprobs":
        ids, logprobs, ranks, _ = sampler(logits, batch).logprobs_tensors
        assert ids.tolist() == [[token, *row.topk(3).indices.tolist()] for token in tokens[5]]
        np.testing.assert_allclose(logprobs, row.log_softmax(0)[ids], atol=1e-5)
        assert ranks.tolist() == [(row >= row[token]).sum() for token in tokens[5]]
    else:
        slots = batch.idx_mapping, batch.idx_mapping_np
        chosen, scores = sampler.sample(logits, *slots, batch.positions, None, None, True)
        assert chosen.tolist() == tokens[5].tolist()
        np.testing.assert_allclose(scores, [processed(row, r) for r in requests.values()], 1e-6)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logits"])
def test_second_sampler_on_cpu_tensors(mode):
    engine.submit(run_second_sampler_on_cpu_tensors, mode).result()
