"""The sizes that the operators around the sampler are timed at."""

import itertools

import torch

from benchmarks.bench import Bench


def sizes(bench: Bench) -> list[tuple[int, int]]:
    """Batches, and the vocabularies of Llama 3, Qwen and Gemma 3."""
    if bench.device == "cpu":
        return [(1, 128256), (8, 128256)]
    return [(b, v) for v, b in itertools.product((128256, 151936, 262144), (1, 64, 256))]


def fp32_logits(bench: Bench, *shape: int) -> torch.Tensor:
    return bench.randn(*shape, dtype=torch.float32)
