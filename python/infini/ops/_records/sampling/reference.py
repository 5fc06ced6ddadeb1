"""What the samplers must give, from a sort in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infini.ops._records import require

# The part of a row's mass by which fp32 exponentials may move a running sum.
SLACK = 2e-6
# Of a probability, as a part of its row's largest.
RESOLUTION = 2**-31


def philox(key: int, counter: int) -> list[int]:
    """Philox4x32-10 of a 64-bit key and a 128-bit counter."""
    words = [counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]
    keys = [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def of_row(setting: Any, row: int) -> Any:
    """A setting is `None`, a number, or a tensor with one value in all or one for each row."""
    if not isinstance(setting, torch.Tensor):
        return setting
    return setting[row if len(setting) > 1 else 0].item()


def uniforms(seed: int, offset: int, row: int) -> list[float]:
    """The two numbers in `[0, 1)` that a row may use."""
    words = philox(seed % 2**64, offset % 2**64 + (row << 64))
    return [(words[i] + (words[i + 1] << 32)) / 2**64 for i in (0, 2)]


def as_compared(logits: torch.Tensor) -> torch.Tensor:
    """What orders the tokens: for fp64 logits, their fp32 distances from the row's largest."""
    if logits.dtype == torch.float64:
        logits = (logits - logits.amax(-1, keepdim=True)).float()
    return logits.double()


class Distribution:
    """The tokens that min-p leaves of one row of logits, in the order of sampling."""

    def __init__(self, logits: torch.Tensor, temperature: float = 1.0, min_p: float = 0.0) -> None:
        self.vocabulary = len(logits)
        signed = logits.cpu() if temperature > 0 else -logits.cpu()
        order = np.argsort(-as_compared(signed).numpy(), kind="stable")
        scaled = signed.double().numpy() / abs(temperature)
        masses = np.exp(scaled[order] - scaled.max())
        stays = masses >= min(min_p, 1)
        self.order, self.masses = order[stays], masses[stays]
        self.running = self.masses.cumsum()

    def top_k(self, k: int | None) -> int:
        return k if k is not None and 0 < k < len(self.order) else len(self.order)

    def kept(self, k: int | None, p: float | None, joint: bool = False) -> int:
        """How many tokens the filters keep."""
        count = self.top_k(k)
        if p is None or p >= 1:
            return count
        goal = p * self.running[-1 if joint else count - 1]
        return min(count, int(self.running.searchsorted(goal)) + 1)

    def probabilities(
        self, k: int | None, p: float | None, joint: bool = False
    ) -> NDArray[np.float64]:
        """By token id."""
        count = self.kept(k, p, joint)
        result = np.zeros(self.vocabulary)
        result[self.order[:count]] = self.masses[:count] / self.running[count - 1]
        return result

    def tokens_between(self, low: float, high: float, count: int) -> list[int]:
        """Those of the first `count` at which the running mass reaches `low` to `high`."""
        slack = SLACK * self.running[count - 1]
        first, last = self.running[:count].searchsorted([low - slack, high + slack])
        return [int(token) for token in self.order[first : min(last + 1, count)]]

    def draws(
        self,
        uniforms: Sequence[float],
        k: int | None = None,
        p: float | None = None,
        joint: bool = False,
    ) -> list[int]:
        """The token that these numbers draw, and any other that rounding could make of it."""
        fewest, most = (self.kept(k, p and p * (1 + s), joint) for s in (-SLACK, SLACK))
        kept = self.running[[fewest - 1, most - 1]]
        top_k_mass = self.running[self.top_k(k) - 1]
        goal = (1 if p is None else p) * (self.running[-1] if joint else top_k_mass)
        first = uniforms[0] * min(goal + 1, top_k_mass)
        tokens = []
        if first < kept[1] * (1 + SLACK):
            tokens += self.tokens_between(first, first, most)
        if first > kept[0] * (1 - SLACK):
            tokens += self.tokens_between(uniforms[1] * kept[0], uniforms[1] * kept[1], most)
        return tokens


def roundings(
    logits: torch.Tensor, temperature: float | None, min_p: float | None
) -> list[Distribution]:
    """A row with the fewest and with the most tokens that a rounded `min_p` could leave."""
    limits = [min_p * (1 + SLACK), min_p * (1 - SLACK)] if min_p and min_p < 1 else [min_p or 0]
    return [Distribution(logits, temperature or 1.0, limit) for limit in limits]


def assert_is_filtered(
    probabilities: torch.Tensor, rows: Sequence[Distribution], k: int | None, p: float | None
) -> None:
    """A softmax over the right first tokens, and exactly 0 elsewhere. `rows` are `roundings`."""
    row, actual = rows[-1], probabilities.cpu().double().numpy()
    # Tied tokens round to the resolution alike, so their errors add up in the goal of top-p.
    slack = SLACK + row.top_k(k) * RESOLUTION / 2 / row.running[row.top_k(k) - 1]
    fewest, most = rows[0].kept(k, p and p * (1 - slack)), row.kept(k, p and p * (1 + slack))
    fewest = min(fewest, int((row.masses > RESOLUTION).sum()))
    count = int(np.count_nonzero(actual))
    require(fewest <= count <= most, f"kept {count} tokens, expected {fewest} to {most}")
    require(actual[row.order[:count]].all(), "kept a token and dropped a likelier one")
    np.testing.assert_allclose(
        actual[row.order[:count]],
        row.masses[:count] / row.running[count - 1],
        rtol=5 * SLACK + count * RESOLUTION / 2,
        atol=RESOLUTION,
    )
