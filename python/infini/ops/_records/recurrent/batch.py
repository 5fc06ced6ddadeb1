"""The packed sequences of a recurrent layer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from infini.ops._records import Arguments, Draw, Values


class Span(NamedTuple):
    """A sequence that is neither empty nor padding."""

    number: int
    rows: slice
    state: int
    has_initial_state: bool
    accepted: int


def spans(a: Values) -> Iterator[Span]:
    offsets = range(len(a.out) + 1) if a.cu_seqlens is None else a.cu_seqlens.tolist()
    for number, (first, end) in enumerate(itertools.pairwise(offsets)):
        accepted = 1 if a.num_accepted_tokens is None else int(a.num_accepted_tokens[number])
        state = number
        if a.state_indices is not None:
            entries = a.state_indices[number]
            state = int(entries[accepted - 1] if entries.ndim else entries)
        has_initial_state = a.has_initial_state is None or bool(a.has_initial_state[number])
        if end > first and state != -1:
            yield Span(number, slice(first, end), state, has_initial_state, accepted)


def largest(values: torch.Tensor) -> float:
    """The largest finite magnitude, or 0."""
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def offsets_of(lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


class RandomBatch:
    """`drafts` is the longest sequence while speculating, or else 0."""

    def __init__(self, draw: Draw, longest: int, has_state_per_token: bool) -> None:
        count, self.drafts = draw.size(5), draw.one_of(0, 0, 0, 1, 4)
        self.arguments: Arguments = {}
        self.tokens, self.longest = count, 1
        if draw.one_of(True, True, False):
            lengths = [draw.size(self.drafts or longest) for _ in range(count)]
            self.arguments["cu_seqlens"] = offsets_of(lengths, draw.index_dtype())
            self.tokens, self.longest = sum(lengths) + draw.one_of(0, 0, 3), max([0, *lengths])
        shape = (count, self.drafts) if self.drafts and has_state_per_token else (count,)
        used = torch.Size(shape).numel()
        self.states = used + draw.integer(0, 2)
        if len(shape) == 2 or draw.flag():
            indices = torch.randperm(self.states, dtype=draw.index_dtype())[:used].view(shape)
            self.arguments["state_indices"] = indices.masked_fill(torch.rand(shape) < 0.2, -1)
        self.arguments["has_initial_state"] = draw.maybe(torch.rand(count) < 0.5)
        if self.drafts:
            self.arguments["num_accepted_tokens"] = draw.indices((count,), self.drafts + 1, 1)
