"""Time per token of `transformers`' own `generate`, with and without `accelerate`."""

import copy
import itertools
import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.bench import OURS, Bench, Result
from infini.ops.runner.checkpoint import PRESETS

PROMPT_TOKENS = 512
NEW_TOKENS = 24
# A static cache makes `generate` compile.
MODES: dict[str, dict[str, object]] = {"eager": {}, "compiled": {"cache_implementation": "static"}}


def twins(bench: Bench, preset: str, dtype: str, layers: int) -> dict[str, Any]:
    """A stock model and an accelerated one, on the same weights."""
    import transformers

    from infini.ops.transformers import accelerate

    options: dict[str, Any] = PRESETS[preset] | {"num_hidden_layers": layers, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**options)
    with torch.device(bench.device):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    accelerate(ours)
    return {OURS: ours, "transformers": stock}


def step_times(model: Any, prompt: torch.Tensor, mode: str) -> list[float]:
    """Microseconds between tokens, past the first few, which hold the prompt and compilation."""
    moments: list[float] = []
    # A streamer gets each token on the host, so its clock is the GPU's too.
    streamer = SimpleNamespace(put=lambda _: moments.append(time.perf_counter()), end=lambda: None)
    model.generate(prompt, max_new_tokens=NEW_TOKENS, streamer=streamer, **MODES[mode])
    return [(end - start) * 1e6 for start, end in itertools.pairwise(moments[4:])]


def compare(bench: Bench, preset: str, dtype: str, layers: int, mode: str) -> None:
    case = f"{preset} {layers} layers {dtype} {mode}"
    if not bench.wants("accelerate", case):
        return
    models = twins(bench, preset, dtype, layers)
    prompt = torch.arange(PROMPT_TOKENS, device=bench.device)[None]
    expected = models["transformers"](prompt, logits_to_keep=1).logits.float()
    error = (models[OURS](prompt, logits_to_keep=1).logits - expected).norm() / expected.norm()
    if not error < (1e-4 if dtype == "float32" else 0.1):
        raise AssertionError(f"{case}: the logits differ by {error} of their norm")

    if bench.device == "cuda":
        for model in models.values():
            step_times(model, prompt, mode)  # cuDNN plans its attention once for each length.
    # A host's speed drifts within seconds, so the two take turns.
    times: dict[str, list[float]] = {name: [] for name in models}
    for name in [*models, *reversed(models)] * (1 if bench.quick else 8):
        times[name] += step_times(models[name], prompt, mode)
    medians = {name: statistics.median(steps) for name, steps in times.items()}
    bench.record(Result(bench.device, "accelerate", case, medians))


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for dtype in ("float32", "bfloat16"):
            compare(bench, "smollm2-135m", dtype, 30, "eager")
    elif bench.quick:
        compare(bench, "llama-3-8b", "bfloat16", 4, "eager")
    else:
        for mode in MODES:
            compare(bench, "llama-3-8b", "bfloat16", 32, mode)
