"""What an engine is asked, and how long it takes. Times are in seconds."""

import random
import statistics
import time
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 64, 512, 256
_ARRIVALS, _ARRIVALS_A_SECOND = 160, 20


def _prompt(draw: random.Random, tokens: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": draw.choices(range(10, 30000), k=tokens)}


def _greedy(tokens: int) -> Any:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _generate(llm: LLM, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    draw = random.Random(0)
    prompts = [_prompt(draw, prompt_tokens) for _ in range(requests)]
    start = time.perf_counter()
    llm.generate(prompts, _greedy(new_tokens), use_tqdm=False)
    return time.perf_counter() - start


def one_request(llm: LLM) -> dict[str, float]:
    steps = [_generate(llm, 1, 128, 16 + NEW_TOKENS) - _generate(llm, 1, 128, 16) for _ in range(3)]
    return {"a token at batch 1": statistics.median(steps) / NEW_TOKENS}


def many_requests(llm: LLM) -> dict[str, float]:
    runs = [_generate(llm, REQUESTS, PROMPT_TOKENS, NEW_TOKENS) for _ in range(2)]
    return {f"{REQUESTS} requests": min(runs)}


def arriving_requests(llm: LLM) -> dict[str, float]:
    """The same Poisson arrivals for every engine, with 32 to 1536 tokens in and 16 to 256 out."""
    draw, engine = random.Random(0), llm.llm_engine
    due = np.cumsum([draw.expovariate(_ARRIVALS_A_SECOND) for _ in range(_ARRIVALS)])
    requests = [
        (_prompt(draw, int(32 * 48 ** draw.random())), _greedy(int(16 * 16 ** draw.random())))
        for _ in due
    ]
    # For each request, when it was due and then when each token came.
    times = [[each] for each in due]
    sent, start = 0, time.perf_counter()
    while sent < len(due) or engine.has_unfinished_requests():
        while sent < len(due) and due[sent] <= time.perf_counter() - start:
            engine.add_request(str(sent), *requests[sent])
            sent += 1
        if engine.has_unfinished_requests():
            outputs = engine.step()
            now = time.perf_counter() - start
            for output in outputs:
                times[int(output.request_id)].append(now)
    waits = {
        "first token": np.array([each[1] - each[0] for each in times]),
        "between tokens": np.concatenate([np.diff(each[1:]) for each in times]),
    }
    return {
        f"{name}, {rank}": float(np.percentile(values, percent))
        for name, values in waits.items()
        for rank, percent in (("median", 50), ("p99", 99))
    }


def warm_up(llm: LLM) -> None:
    """Some kernels are compiled or loaded only when a batch of their size first comes."""
    for prompt_tokens in range(100, 2000, 150):
        _generate(llm, 1, prompt_tokens, 2)
    _generate(llm, REQUESTS, PROMPT_TOKENS, 4)
    arriving_requests(llm)


def measure(llm: LLM) -> dict[str, float]:
    return one_request(llm) | many_requests(llm) | arriving_requests(llm)
