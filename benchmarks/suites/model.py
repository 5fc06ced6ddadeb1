"""Whole models: time per token beside `transformers`, where that time goes, and peak memory.

- `generate` is our runner.
- `step` is every call of one operator and shape in a decode step, timed on its own.
- `pack` is loading a model with `--quantize`: drawing each matrix, rounding it and packing it.
"""

import contextlib
import functools
import gc
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import timing
from benchmarks.bench import OURS, Bench, Result
from infini import ops
from infini.ops.runner.blocks import Decoder, Experts
from infini.ops.runner.checkpoint import PRESETS, RandomWeights, Sampling
from infini.ops.runner.devices import Ranks, arrays_for, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights

PROMPT_TOKENS = 512
# Model, dtype and batch.
CASES = {
    "cpu": [("smollm2-135m", "bfloat16", 1), ("smollm2-135m", "float32", 1)],
    "cuda": [
        ("llama-3-8b", "bfloat16", 1),
        ("llama-3-8b", "bfloat16", 16),
        ("qwen3-30b-a3b", "bfloat16", 1),
        ("gpt-oss-20b", "bfloat16", 1),
    ],
}
# Model, `--quantize` and batches. The activations, the embedding and the head are bf16.
QUANTIZED_CASES = {
    "cpu": [("smollm2-135m", "int4", [1])],
    "cuda": [
        ("llama-3-8b", "int4", [1, 16]),
        ("llama-3-8b", "fp8", [1, 16]),
        ("qwen3.5-35b-a3b", "fp8", [1]),
    ],
}


def run(bench: Bench) -> None:
    for preset, dtype, batch in CASES[bench.device]:
        case = f"{preset} {dtype} batch {batch}"
        peers: dict[str, float] = {}
        is_floats = "quantization_config" not in PRESETS[preset]  # Which transformers can draw.
        if is_floats and bench.wants("transformers", case) and (batch == 1 or not bench.quick):
            peers = time_transformers(bench, preset, dtype, batch)
            gc.collect()  # The device may have no room for both models.
        if bench.wants("generate", case) or bench.wants("step", case):
            time_runner(bench, case, load(bench, preset, dtype), batch, peers)
        if bench.device == "cpu" and bench.wants("memory", case):
            measure_peak_memory(case, preset, dtype)
        gc.collect()
    for preset, quantize, batches in QUANTIZED_CASES[bench.device]:
        time_quantized(bench, preset, quantize, batches)
        gc.collect()


def load(bench: Bench, preset: str, dtype: str, quantize: str | None = None) -> Decoder:
    ranks = Ranks(choose_device(bench.device))
    return load_weights(RandomWeights(preset), arrays_for(ranks), ranks, dtype, quantize)


def time_quantized(bench: Bench, preset: str, quantize: str, batches: list[int]) -> None:
    name = f"{preset} {quantize}"
    cases = {f"{name} batch {batch}": batch for batch in batches}
    wanted = [case for case in cases if bench.wants("generate", case) or bench.wants("step", case)]
    if not (wanted or bench.wants("pack", name)):
        return
    start = time.perf_counter()
    model = load(bench, preset, "bfloat16", quantize)
    ops.check_errors(model.scope.ranks.device)  # It waits for the device.
    if bench.wants("pack", name):
        microseconds = (time.perf_counter() - start) * 1e6
        bench.record(Result(bench.device, "pack", name, {OURS: microseconds}))
    for case in wanted:
        time_runner(bench, case, model, cases[case], {})


def new_tokens(bench: Bench) -> int:
    return 24 if bench.quick else 96


def per_token(moments: list[float]) -> float:
    """Microseconds between tokens, past the first few, which hold the prompt and compilation."""
    return statistics.median(end - start for start, end in itertools.pairwise(moments[4:])) * 1e6


def bytes_read_per_token(model: Decoder) -> int:
    """Of the experts, only those that one token chooses count, and a shared one."""
    weights = model.scope.weights
    embedding = model.vocabulary.embedding
    matrices = [x for each in weights.declared if each is not embedding for x in each.matrices]
    matrices += [x for each in weights.quantized if each is not embedding for x in each.matrices]
    size: int = sum(matrix.array.nbytes for matrix in matrices)
    for _, block in model.blocks:
        if isinstance(block, Experts):
            size += block.weights.router.nbytes
            count, top_k = block.routing.num_experts, block.routing.top_k
            for bank in block.weights.banks:
                chosen = sum(top_k / count if expert < count else 1 for expert in bank.experts)
                size += round(chosen * (bank.gate_up.array[0].nbytes + bank.down.array[0].nbytes))
    return size


def require_finite(case: str, logits: NDArray[Any]) -> None:
    if not np.isfinite(logits.astype("float32")).all():
        raise RuntimeError(f"{case}: the logits are not finite")


def time_runner(
    bench: Bench, case: str, weights: Decoder, batch: int, peers: dict[str, float]
) -> None:
    ranks = weights.scope.ranks
    arrays = arrays_for(ranks)
    prompts = torch.randint(weights.config.vocab_size, (batch, PROMPT_TOKENS)).tolist()
    engine = Engine(weights, arrays, ranks, prompts, new_tokens(bench) + 1, Sampling())
    moments = [time.perf_counter() for _ in itertools.islice(engine.generate(), new_tokens(bench))]
    require_finite(case, arrays.read(engine.logits))

    times = {OURS: per_token(moments)} | peers
    size = bytes_read_per_token(weights)
    bench.record(Result(bench.device, "generate", case, times, size, ceiling=bench.ceiling("read")))
    if bench.wants("step", case):
        engine.prefill()
        timer = timing.time_on_host if bench.device == "cpu" else timing.time_on_gpu
        for name, calls in calls_of_a_step(engine).items():
            total = timer(calls, 0.03) * len(calls)
            bench.record(Result(bench.device, "step", f"{len(calls)} x {name}", {OURS: total}))


def calls_of_a_step(engine: Engine) -> dict[str, list[timing.Call]]:
    """Runs one decode step and returns its operator calls by name, and products by shape too."""
    calls: dict[str, list[timing.Call]] = {}

    class Recorder:
        def __getattr__(self, name: str) -> Callable[..., None]:
            def record(*args: Any, **kwargs: Any) -> None:
                call = functools.partial(getattr(ops, name), *args, **kwargs)
                shape = f" {[len(args[1]), args[0].shape[-1]]}" if "linear" in name else ""
                calls.setdefault(name + shape, []).append(call)
                call()

            return record

    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("infini.ops.runner.") and getattr(module, "ops", None) is ops:
                stack.enter_context(mock.patch.object(module, "ops", Recorder()))
        engine.decode_step()
    # The step opens by advancing its positions. Repeating that would move them past the cache.
    del calls["add"][:2]
    return {name: group for name, group in calls.items() if group}


def time_transformers(bench: Bench, preset: str, dtype: str, batch: int) -> dict[str, float]:
    import transformers

    config = transformers.AutoConfig.for_model(**PRESETS[preset], eos_token_id=None)
    with torch.device(bench.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        prompts = torch.randint(config.vocab_size, (batch, PROMPT_TOKENS))

    def generate(**options: object) -> float:
        moments: list[float] = []
        # A streamer gets each token on the host, so its clock is the GPU's too.
        streamer = mock.Mock(put=lambda _: moments.append(time.perf_counter()))
        model.generate(prompts, max_new_tokens=new_tokens(bench), streamer=streamer, **options)
        return per_token(moments)

    modes: dict[str, dict[str, object]] = {"eager": {}}
    is_dense = "num_experts_per_tok" not in PRESETS[preset]
    if bench.device == "cuda" and batch == 1 and is_dense and not bench.quick:
        modes["compiled"] = {"cache_implementation": "static"}  # Which makes `generate` compile.
    stock: dict[str, float] = {}
    for mode, options in modes.items():
        generate(**options)  # cuDNN plans its attention once for each length.
        stock[f"transformers {mode}"] = generate(**options)
    torch.compiler.reset()  # Its graphs would keep memory that the next model needs.
    return stock


def peak_memory_bytes(*model_flags: str) -> int:
    flags = [*model_flags, "--device", "cpu", "--prompt", "." * PROMPT_TOKENS, "--max-tokens", "32"]
    # The child reads its own peak: the one that `wait` reports starts from this process's size.
    script = (
        "import sys; from infini.ops._commands import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, "generate", *flags]
    status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure_peak_memory(case: str, preset: str, dtype: str) -> None:
    peak_bytes = peak_memory_bytes("--random-weights", preset, "--dtype", dtype)
    weights = load_weights(RandomWeights(preset), arrays_for(Ranks()), Ranks(), dtype)
    size = bytes_read_per_token(weights)
    print(
        f"{'memory':24} {case:34} {peak_bytes / 1e6:10.0f} MB at peak, {size / 1e6:.0f} of weights"
    )
