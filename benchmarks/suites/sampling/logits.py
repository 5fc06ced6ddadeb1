"""What changes logits in place, before the draw."""

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.sampling._cases import fp32_logits, sizes
from infini import ops
from infini.ops._records.sampling.logits import forbidden_tokens

# The parts of the vocabulary that a prompt and an answer hold.
IN_PROMPT, IN_ANSWER = 0.008, 0.002


def torch_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    places = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (bitmask[:, :, None] >> places & 1).flatten(1)
    logits.masked_fill_(allowed == 0, -torch.inf)


def compare_bitmask(bench: Bench, batch: int, vocabulary: int, allowed: float) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        bits = torch.rand(batch, vocabulary // 32, 32, device=bench.device) < allowed
        bitmask = (bits << torch.arange(32, device=bench.device)).sum(2).int()
        return fp32_logits(bench, batch, vocabulary), bitmask

    def ours(logits: Tensor, bitmask: Tensor) -> None:
        ops.apply_token_bitmask(logits, bitmask, None)

    def check(logits: Tensor, bitmask: Tensor) -> None:
        ours(logits, bitmask)
        assert torch.equal(logits.isinf(), forbidden_tokens(bitmask, vocabulary))

    bench.compare(
        "apply_token_bitmask",
        f"{batch}x{vocabulary} allowed={allowed}",
        make_inputs,
        {OURS: ours, "eager": torch_bitmask, **bench.compiled(torch_bitmask)},
        check,
        cost_of("apply_token_bitmask", "logits", "bitmask"),
    )


def torch_penalties(logits: Tensor, in_prompt: Tensor, counts: Tensor, penalties: Tensor) -> None:
    repetition, frequency, presence = penalties[:, :, None]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    penalized = torch.where(in_prompt | (counts > 0), repeated, logits)
    logits.copy_(penalized - frequency * counts - presence * (counts > 0))


def compare_penalties(bench: Bench, batch: int, vocabulary: int) -> None:
    penalties = torch.tensor([[1.01], [0.1], [0.2]], device=bench.device).repeat(1, batch)
    repetition, frequency, presence = penalties

    def make_inputs() -> tuple[Tensor, ...]:
        chances = torch.rand(2, batch, vocabulary, device=bench.device)
        history = chances[0] < IN_PROMPT, 2 * (chances[1] < IN_ANSWER).int()
        return fp32_logits(bench, batch, vocabulary), *history, penalties

    def ours(logits: Tensor, in_prompt: Tensor, counts: Tensor, _: Tensor) -> None:
        ops.apply_penalties(logits, in_prompt, counts, repetition, frequency, presence, None)

    def check(logits: Tensor, *others: Tensor) -> None:
        expected = logits.clone()
        torch_penalties(expected, *others)
        ours(logits, *others)
        torch.testing.assert_close(logits, expected)

    bench.compare(
        "apply_penalties",
        f"{batch}x{vocabulary}",
        make_inputs,
        {OURS: ours, "eager": torch_penalties, **bench.compiled(torch_penalties)},
        check,
        cost_of("apply_penalties", "logits", "prompt_mask", "output_counts"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    for batch, vocabulary in sizes(bench):
        # A grammar allows few tokens, or inside a string nearly all. Half at random is the worst.
        for allowed in (0.001, 0.99, 0.5):
            compare_bitmask(bench, batch, vocabulary, allowed)
        compare_penalties(bench, batch, vocabulary)
