"""The lengths and the pages of a batch of sequences."""

import random

import torch
from torch import Tensor


def lengths(count: int, shortest: int, longest: int) -> list[int]:
    generator = random.Random(0)
    return [generator.randint(shortest, longest) for _ in range(count)]


def shuffled_table(seqlens: Tensor, page: int) -> Tensor:
    """A block table that uses each page once, in a random order."""
    used = torch.arange(0, int(seqlens.max()), page, device=seqlens.device) < seqlens[:, None]
    pages = torch.randperm(int(used.sum()), dtype=torch.int32, device=seqlens.device)
    return torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, pages)
