"""Whole models on the CPU, in bf16, beside transformers and llama.cpp."""

import importlib.util
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import llama_cpp
from benchmarks.bench import OURS, Bench, Result
from benchmarks.suites.model import bytes_read_per_token, require_finite
from infini.ops.runner.checkpoint import PRESETS, RandomWeights, Sampling
from infini.ops.runner.devices import Ranks, arrays_for
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights

MODELS = ("smollm2-135m", "llama-3.2-1b", "granite-3.1-1b-a400m")
PROMPT = list(range(512))
NEW_TOKENS = 16

Step = Callable[[], object]


def measure(prefill: Step, decode: Step) -> tuple[float, float]:
    """Microseconds for the prompt, and for each token after it: the better of two runs."""
    prefills, decodes = [], []
    for _ in range(2):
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


def compare(bench: Bench, name: str, folder: Path) -> None:
    ranks = Ranks()
    arrays = arrays_for(ranks)
    weights = load_weights(RandomWeights(name), arrays, ranks)
    engine = Engine(weights, arrays, ranks, [PROMPT], NEW_TOKENS + 1, Sampling())
    contenders: dict[str, Callable[[], tuple[float, float]]] = {}
    if llama_cpp.is_installed() and PRESETS[name]["model_type"] == "llama":
        llama_cpp.write_gguf(name, "bf16", path := folder / "model.gguf")
        threads = torch.get_num_threads()
        contenders["llama.cpp"] = partial(llama_cpp.measure, path, len(PROMPT), NEW_TOKENS, threads)
    if importlib.util.find_spec("transformers"):
        contenders["transformers"] = partial(measure, *transformers_steps(bench, name))
    contenders[OURS] = partial(measure, engine.prefill, engine.decode_step)

    # A shared machine's speed drifts within seconds, so the contenders take turns.
    rounds = [
        {who: run() for who, run in contenders.items()} for _ in range(1 if bench.quick else 3)
    ]
    require_finite(name, engine.logits)
    prefills, decodes = (
        {who: min(r[who][i] for r in rounds) for who in contenders} for i in (0, 1)
    )
    bench.record(Result("cpu", "prefill", f"{name}, {len(PROMPT)} tokens", prefills))
    size = bytes_read_per_token(weights)
    bench.record(Result("cpu", "decode", name, decodes, size, ceiling=bench.ceiling("read")))


def run(bench: Bench) -> None:
    for name in MODELS:
        if bench.device == "cpu" and (bench.wants("prefill", name) or bench.wants("decode", name)):
            with tempfile.TemporaryDirectory() as folder:
                compare(bench, name, Path(folder))
