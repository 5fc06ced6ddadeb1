"""Whole models in vLLM on a GPU, with our plug-in and without, on random weights.

vLLM keeps its defaults, but for sizes and prefix caching. An engine takes a minute or two to start,
so as many start at once as fit in memory. Then they are timed one at a time.
"""

import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.bench import OURS, Bench, Result

# The preset, its weights' format, and how many GB those take.
MODELS = (
    ("llama-3-8b", "bf16", 16.1),
    ("llama-3-8b", "int4", 5.8),
    ("llama-3-8b", "fp8", 9.1),
    ("qwen3-30b-a3b", "bf16", 61.1),
)
_CACHE_GB = 6.6  # Enough for 64 requests of 768 tokens.
_OTHER_GB = 5  # Activations, graphs and CUDA's own.
_OPTIONS = {
    "load_format": "random",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 256,  # With fewer, vLLM would capture fewer graphs than by default.
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": False,  # The workloads repeat their prompts.
    "kv_cache_memory_bytes": int(_CACHE_GB * 1e9),
    "gpu_memory_utilization": 0.05,  # With a given cache, only what must be free at the start.
}


class Engine(NamedTuple):
    preset: str
    weights: str
    gigabytes: float
    contender: str

    @property
    def case(self) -> str:
        return f"{self.preset} {self.weights}"


def serve(engine: Engine, parent: Connection) -> None:
    """In a process of its own: starts when told, and then measures when told."""
    os.environ["INFINI_OPS_VLLM"] = str(int(engine.contender == OURS))
    from benchmarks.engines import random_weights, workloads  # isort: skip
    from vllm import LLM, envs

    # The path is part of the key of vLLM's compile cache.
    folder = Path(envs.VLLM_CACHE_ROOT, "infiniops", "-".join((*engine[:2], engine.contender)))
    random_weights.write_config(engine.preset, engine.weights, folder)
    options = {"linear_backend": "marlin"} if engine.contender == "vLLM Marlin" else {}
    parent.recv()
    executor = random_weights.Executor
    llm = LLM(str(folder), distributed_executor_backend=executor, **_OPTIONS | options)
    workloads.warm_up(llm)
    parent.send(None)
    parent.recv()
    parent.send(workloads.measure(llm))
    llm.llm_engine.engine_core.shutdown()


def groups_that_fit(engines: list[Engine], gigabytes: float) -> Iterator[list[Engine]]:
    while engines:
        group = engines[:1]
        for engine in engines[1:]:
            if sum(each.gigabytes for each in (*group, engine)) <= gigabytes:
                group.append(engine)
        yield group
        engines = [engine for engine in engines if engine not in group]


def measure(engines: list[Engine]) -> Iterator[tuple[Engine, dict[str, float]]]:
    context = multiprocessing.get_context("spawn")
    processes: dict[Engine, Any] = {}
    pipes = {}
    try:
        for engine in engines:
            pipes[engine], childs_end = context.Pipe()
            processes[engine] = context.Process(target=serve, args=(engine, childs_end))
            processes[engine].start()
            childs_end.close()  # So that its death is an error here, and not an endless wait.
        for group in groups_that_fit(engines, torch.cuda.mem_get_info()[0] / 1e9):
            for engine in group:
                pipes[engine].send("start")
            for engine in group:
                pipes[engine].recv()
            for engine in group:
                pipes[engine].send("measure")
                yield engine, pipes[engine].recv()
            for engine in group:
                processes[engine].join()
    finally:
        for pipe in pipes.values():
            pipe.close()  # Any that still waits then ends, and takes its engine along.


def run(bench: Bench) -> None:
    if not bench.has_vllm:
        return
    engines = [
        Engine(preset, weights, gigabytes + _CACHE_GB + _OTHER_GB, contender)
        for preset, weights, gigabytes in MODELS
        for contender in (OURS, "vLLM", *["vLLM Marlin"] * (weights == "int4"))
        if bench.wants("vllm", f"{preset} {weights}")
    ]
    times: dict[tuple[str, str], dict[str, float]] = {}
    for engine, seconds in measure(engines):
        for workload, time in seconds.items():
            times.setdefault((workload, engine.case), {})[engine.contender] = time * 1e6
    for (workload, case), microseconds in times.items():
        bench.record(Result("cuda", workload, case, microseconds))
