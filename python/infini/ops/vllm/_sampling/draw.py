"""What the samplers of both model runners do with a batch of logits."""

from typing import NamedTuple

import torch
from vllm.v1.outputs import LogprobsTensors

from infini import ops
from infini.ops import functional

# The most that `top_logprobs` lists.
_MOST_LOGPROBS = 1024
# At this temperature every finite logit has the same probability.
_FLAT = 1e30


class Settings(NamedTuple):
    """In the operators' order. Each has a value for every row, or is `None` if no row uses it."""

    top_k: torch.Tensor | None = None
    top_p: torch.Tensor | None = None
    min_p: torch.Tensor | None = None
    temperature: torch.Tensor | None = None

    def of_rows(self, rows: torch.Tensor) -> "Settings":
        return self if self is GREEDY else Settings(*(x if x is None else x[rows] for x in self))


# A `top_k` on the host travels with the launch, so the kernel loads nothing but the logits.
GREEDY = Settings(top_k=torch.ones(1, dtype=torch.int32, device="cpu"))


def draw(
    logits: torch.Tensor,
    settings: Settings,
    seeds: torch.Tensor,
    offsets: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """A token for each row. It depends on that row's logits, settings, seed and offset alone."""
    tokens = logits.new_empty(logits.shape[0], dtype=dtype)
    ops.top_k_top_p_sample_infinilm(logits, *settings, seeds, offsets, tokens)
    return tokens


def likeliest(logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each row's greedy token. On a GPU this is one kernel, where `argmax` may be two."""
    tokens = logits.new_empty(logits.shape[0], dtype=dtype)
    ops.top_k_top_p_sample_infinilm(logits, GREEDY.top_k, None, 0, 0, tokens)
    return tokens


def processed_logits(logits: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The logits over the temperature, and -inf for the tokens that the filters drop."""
    top_k, top_p, min_p, temperature = settings
    if temperature is None:
        return logits
    scaled = logits / temperature.masked_fill(temperature == 0, 1)[:, None]
    if top_k is None and top_p is None and min_p is None:
        return scaled
    # A very unlikely token's probability rounds to 0 as well. So a row that filters by rank alone
    # is made flat, which changes no rank.
    by_rank = torch.ones_like(temperature, dtype=torch.bool)
    if top_p is not None:
        by_rank &= top_p >= 1
    if min_p is not None:
        by_rank &= min_p <= 0
    temperature = temperature.masked_fill(by_rank, _FLAT)
    probabilities = functional.sampling_probs(logits, top_k, top_p, min_p, temperature)
    return scaled.masked_fill_(probabilities == 0, -torch.inf)


def has_logprobs(mode: str, count: int | None) -> bool:
    """Whether `logprobs_of` gives what is asked for."""
    return count is None or (mode == "raw_logprobs" and 0 <= count <= _MOST_LOGPROBS)


def logprobs_of(
    logits: torch.Tensor, count: int | None, tokens: torch.Tensor
) -> LogprobsTensors | None:
    """Those of `tokens` and then of the `count` likeliest, as vLLM lays them out."""
    if count is None:
        return None
    logprobs, ids, token_logprobs, ranks = functional.top_logprobs(logits, count, tokens)
    return LogprobsTensors(
        logprob_token_ids=torch.column_stack((tokens, ids)),
        logprobs=torch.column_stack((token_logprobs, logprobs)),
        selected_token_ranks=ranks,
    )
