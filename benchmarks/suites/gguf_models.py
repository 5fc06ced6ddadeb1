"""GGUF files on the CPU, beside llama.cpp on the same file and threads.

- `prompt` is 512 tokens, and `generation` one token after a short prompt or after 4096 tokens.
- `first token` is a whole process that answers with one token, with the file cached.
- `memory` is the peak of a process with a prompt of 512 tokens.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import llama_cpp
from benchmarks.bench import OURS, Bench, Result
from benchmarks.suites.model import bytes_read_per_token, peak_memory_bytes, require_finite
from infini.ops.runner.blocks import Decoder
from infini.ops.runner.checkpoint import Sampling, open_checkpoint
from infini.ops.runner.devices import NumpyArrays, Ranks
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights

PRESET = "llama-3.2-1b"
KINDS = ("q4_k_m", "q4_0", "q8_0", "bf16")
PROMPT_TOKENS, LONG_CONTEXT, NEW_TOKENS = 512, 4096, 32
MEASURES = ("prompt", "generation", f"generation at {LONG_CONTEXT}", "first token", "memory")


def best_of(runs: int, call: Callable[[], object]) -> float:
    """In microseconds."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def engine_for(model: Decoder, prompt_tokens: int) -> Engine:
    prompts = [list(range(prompt_tokens))]
    return Engine(model, NumpyArrays(), Ranks(), prompts, 2 * NEW_TOKENS + 1, Sampling())


def generate(engine: Engine) -> None:
    for _ in range(NEW_TOKENS):
        engine.decode_step()


def time_tokens(bench: Bench, path: Path, case: str) -> None:
    model = load_weights(open_checkpoint(str(path)), NumpyArrays(), Ranks())
    runs = 1 if bench.quick else 2

    def peer(options: str, tokens: int = 1) -> dict[str, float]:
        if not llama_cpp.is_installed():
            return {}
        total = llama_cpp.fastest(path, torch.get_num_threads(), options, quick=bench.quick)
        return {"llama.cpp": total / tokens}

    if bench.wants("prompt", case):
        times = {OURS: best_of(runs, engine_for(model, PROMPT_TOKENS).prefill)}
        bench.record(Result("cpu", "prompt", case, times | peer(f"-p {PROMPT_TOKENS} -n 0")))
    for name, context in zip(MEASURES[1:3], (1, LONG_CONTEXT), strict=True):
        if not bench.wants(name, case):
            continue
        (engine := engine_for(model, context)).prefill()
        total = best_of(runs, partial(generate, engine))
        require_finite(case, engine.logits)
        times = {OURS: total / NEW_TOKENS} | peer(f"-p 0 -n {NEW_TOKENS} -d {context}", NEW_TOKENS)
        ceiling = bench.ceiling("read")
        bench.record(Result("cpu", name, case, times, bytes_read_per_token(model), ceiling=ceiling))


def time_first_token(bench: Bench, path: Path, case: str) -> None:
    threads = str(torch.get_num_threads())
    ours = ["-m", "infini.ops", "generate", "--device", "cpu", "--raw", "--max-tokens", "1"]
    commands = {OURS: [sys.executable, *ours, "--model", str(path), "--prompt", "Hello"]}
    if llama_cpp.is_installed():
        flags = ["-n", "1", "-c", "512", "-t", threads, "-no-cnv", "--no-warmup"]
        commands["llama.cpp"] = ["llama-completion", *flags, "-m", str(path), "-p", "Hello"]

    def time_of(command: list[str]) -> float:
        environment = os.environ | {"OMP_NUM_THREADS": threads}
        return best_of(
            2, lambda: subprocess.run(command, env=environment, check=True, capture_output=True)
        )

    bench.record(
        Result("cpu", "first token", case, {who: time_of(x) for who, x in commands.items()})
    )
    start = time_of([sys.executable, "-c", "import numpy"])
    print(f"{'':24} {'of which starting Python and NumPy':34} {start:10.2f} us")


def run(bench: Bench) -> None:
    for kind in KINDS:
        case = f"{PRESET} {kind}"
        if bench.device != "cpu" or not any(bench.wants(name, case) for name in MEASURES):
            continue
        with tempfile.TemporaryDirectory() as folder:
            llama_cpp.write_gguf(PRESET, kind, path := Path(folder) / "model.gguf")
            if any(bench.wants(name, case) for name in MEASURES[:3]):
                time_tokens(bench, path, case)
            if bench.wants("first token", case):
                time_first_token(bench, path, case)
            if bench.wants("memory", case):
                peak, size = peak_memory_bytes("--model", str(path)), path.stat().st_size
                print(
                    f"{'memory':24} {case:34} {peak / 1e6:10.0f} MB; the file has {size / 1e6:.0f}"
                )
