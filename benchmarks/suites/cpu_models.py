"""Whole models on the CPU, in bf16, beside transformers and llama.cpp, and where the time goes."""

import collections
import importlib.util
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import llama_cpp
from benchmarks.bench import OURS, Bench, Result
from infini import ops
from infini.ops.runner import engine as engine_module
from infini.ops.runner import model as model_module
from infini.ops.runner.arrays import arrays_for
from infini.ops.runner.config import Sampling
from infini.ops.runner.engine import Engine
from infini.ops.runner.random_weights import PRESETS, RandomWeights
from infini.ops.runner.ranks import join
from infini.ops.runner.weights import Weights, load_weights

MODELS = ("smollm2-135m", "llama-3.2-1b")
PROMPT = list(range(512))
NEW_TOKENS = 16

Step = Callable[[], object]


def measure(prefill: Step, decode: Step, repeats: int) -> tuple[float, float]:
    """Microseconds for the prompt, and for each token after it: the best of the repeats."""
    prefills, decodes = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        prefill()
        middle = time.perf_counter()
        for _ in range(NEW_TOKENS):
            decode()
        prefills.append(middle - start)
        decodes.append((time.perf_counter() - middle) / NEW_TOKENS)
    return min(prefills) * 1e6, min(decodes) * 1e6


def transformers_steps(bench: Bench, name: str) -> tuple[Step, Step]:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**PRESETS[name])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = {key: bench.randn(*x.shape).mul_(0.02) for key, x in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    latest: list[Any] = []

    def prefill() -> None:
        latest[:] = [model(torch.tensor([PROMPT]), use_cache=True, logits_to_keep=1)]

    def decode() -> None:
        token, cache = latest[0].logits.argmax(-1), latest[0].past_key_values
        latest[:] = [model(token, past_key_values=cache, use_cache=True)]

    return prefill, decode


class TimedOperators:
    """Stands in for `infini.ops`, and adds up the seconds that each operator takes."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def __getattr__(self, name: str) -> Callable[..., None]:
        operator = getattr(ops, name)

        def timed(*args: object, **kwargs: object) -> None:
            start = time.perf_counter()
            operator(*args, **kwargs)
            self.seconds[name] += time.perf_counter() - start

        setattr(self, name, timed)
        return timed


def print_shares(step: Step, count: int) -> None:
    timed = TimedOperators()
    with (
        mock.patch.object(model_module, "ops", timed),
        mock.patch.object(engine_module, "ops", timed),
    ):
        for _ in range(count):
            step()
    ranked = sorted(timed.seconds.items(), key=lambda item: -item[1])
    print("    " + ", ".join(f"{name} {seconds / count * 1e6:.0f} us" for name, seconds in ranked))


def bytes_read_per_token(weights: Weights) -> int:
    arrays = [x for layer in weights.layers for x in vars(layer).values() if x is not None]
    return sum(int(x.nbytes) for x in (*arrays, weights.head))


def compare(bench: Bench, name: str) -> None:
    repeats = 2 if bench.quick else 5
    with join("cpu", False) as ranks:
        arrays = arrays_for(ranks)
        weights = load_weights(RandomWeights(name), arrays, ranks)
        engine = Engine(weights, arrays, ranks, [PROMPT], NEW_TOKENS + 1, Sampling())
        times = {OURS: measure(engine.prefill, engine.decode_step, repeats)}
        if not torch.from_numpy(engine.logits.astype("float32")).isfinite().all():
            raise AssertionError("the logits are not finite")
        if importlib.util.find_spec("transformers"):
            times["transformers"] = measure(*transformers_steps(bench, name), repeats)
        if llama_cpp.is_installed():
            threads = torch.get_num_threads()
            times["llama.cpp"] = llama_cpp.measure(
                weights, len(PROMPT), NEW_TOKENS, threads, repeats
            )

        prefills, decodes = ({who: pair[i] for who, pair in times.items()} for i in range(2))
        bench.record(Result("cpu", "prefill", f"{name}, {len(PROMPT)} tokens", prefills))
        print_shares(engine.prefill, 1)
        ceiling = 0 if bench.quick else bench.ceilings["read"]
        size = bytes_read_per_token(weights)
        bench.record(Result("cpu", "decode", name, decodes, size, ceiling=ceiling))
        print_shares(engine.decode_step, NEW_TOKENS)


def run(bench: Bench) -> None:
    for name in MODELS:
        if bench.device == "cpu" and (bench.wants("prefill", name) or bench.wants("decode", name)):
            compare(bench, name)
