"""Distributions: the sampler's, its first log-probabilities, and verifying drafts against one."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.sampling._cases import fp32_logits, sizes
from infini import ops

TEMPERATURE, MIN_P, TOP_K, TOP_P = 0.8, 0.05, 50, 0.9
LOGPROBS, DRAFTS = 20, 3


def torch_softmax(logits: Tensor, _: Tensor) -> Tensor:
    return (logits / TEMPERATURE).softmax(1)


def torch_min_p(logits: Tensor, _: Tensor) -> Tensor:
    masses = ((logits - logits.amax(1, keepdim=True)) / TEMPERATURE).exp()
    masses = masses.masked_fill(masses < MIN_P, 0)
    return masses / masses.sum(1, keepdim=True)


def keep_top_p(logits: Tensor, values: Tensor, ids: Tensor) -> Tensor:
    masses = (values / TEMPERATURE).softmax(1)
    masses = masses.masked_fill(masses.cumsum(1) - masses >= TOP_P, 0)
    return torch.zeros_like(logits).scatter(1, ids, masses / masses.sum(1, keepdim=True))


def torch_top_k_top_p(logits: Tensor, _: Tensor) -> Tensor:
    return keep_top_p(logits, *logits.topk(TOP_K))


def torch_top_p(logits: Tensor, _: Tensor) -> Tensor:
    return keep_top_p(logits, *logits.sort(descending=True))


FILTERS: list[tuple[dict[str, float], Callable[[Tensor, Tensor], Tensor]]] = [
    ({}, torch_softmax),
    ({"min_p": MIN_P}, torch_min_p),
    ({"k": TOP_K, "p": TOP_P}, torch_top_k_top_p),
    ({"p": TOP_P}, torch_top_p),
]


def compare_probs(
    bench: Bench,
    batch: int,
    vocabulary: int,
    filters: dict[str, float],
    peer: Callable[[Tensor, Tensor], Tensor],
) -> None:
    settings = {
        name: torch.full((batch,), value, device=bench.device)
        for name, value in (filters | {"temperature": TEMPERATURE}).items()
    }
    k, p, min_p, temperature = map(settings.get, ("k", "p", "min_p", "temperature"))

    def ours(logits: Tensor, out: Tensor) -> None:
        ops.sampling_probs(logits, k, p, min_p, temperature, out)

    def check(logits: Tensor, out: Tensor) -> None:
        ours(logits, out)
        # The peer breaks ties its own way, and its running sum in fp32 may move the cut a little.
        ours_sorted, expected = (x[0].sort().values for x in (out, peer(logits, out)))
        assert (ours_sorted - expected).abs().sum() < 1e-3

    # Inductor 2.11 fails on the running sum of several whole rows.
    compiled = {} if peer is torch_top_p and batch > 1 else bench.compiled(peer)
    bench.compare(
        "sampling_probs",
        f"{batch}x{vocabulary} {' '.join(f'{n}={x}' for n, x in filters.items()) or 'unfiltered'}",
        lambda: tuple(fp32_logits(bench, 2, batch, vocabulary)),
        {OURS: ours, "eager": peer, **compiled},
        check,
        cost_of("sampling_probs", "logits", "out"),
    )


def torch_logprobs(logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    return *logprobs.topk(LOGPROBS), chosen[:, 0], (logprobs >= chosen).sum(1)


def compare_logprobs(bench: Bench, batch: int, vocabulary: int) -> None:
    values, chosen = (torch.empty(batch, *n, device=bench.device) for n in ([LOGPROBS], []))
    indices, ranks = values.int(), chosen.int()

    def make_inputs() -> tuple[Tensor, ...]:
        tokens = torch.randint(vocabulary, (batch,), device=bench.device)
        return fp32_logits(bench, batch, vocabulary), tokens

    def ours(logits: Tensor, tokens: Tensor) -> None:
        ops.top_logprobs(logits, tokens, values, indices, chosen, ranks)

    def check(logits: Tensor, tokens: Tensor) -> None:
        ours(logits, tokens)
        torch.testing.assert_close((values, chosen), torch_logprobs(logits, tokens)[::2])

    bench.compare(
        "top_logprobs",
        f"{batch}x{vocabulary} n={LOGPROBS}",
        make_inputs,
        {OURS: ours, "eager": torch_logprobs, **bench.compiled(torch_logprobs)},
        check,
        cost_of("top_logprobs", "logits"),
        ceiling="read",
    )


def torch_verify(q: Tensor, ids: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    rows, places = (torch.arange(size, device=p.device) for size in p.shape[:2])
    drafted, wanted = (x.gather(2, ids[:, :, None])[:, :, 0] for x in (q, p))
    kept = (torch.rand_like(drafted) * drafted < wanted).cumprod(1).sum(1)
    refused = q[rows, kept.clamp(max=DRAFTS - 1)] * (kept < DRAFTS)[:, None]
    weights = (p[rows, kept] - refused).relu()
    # Each device's faster way to draw.
    if p.is_cuda:
        drawn = (weights / -torch.rand_like(weights).log()).argmax(1, keepdim=True)
    else:
        running = weights.cumsum(1)
        drawn = torch.searchsorted(running, running[:, -1:] * torch.rand(len(p), 1))
    out = torch.where(places < kept[:, None], torch.nn.functional.pad(ids, (0, 1)), -1)
    return torch.where(places == kept[:, None], drawn, out), kept + 1


def compare_speculation(bench: Bench, batch: int, vocabulary: int) -> None:
    seed, offset = torch.tensor([[1], [0]], device=bench.device)
    out = torch.empty(batch, DRAFTS + 1, dtype=torch.int32, device=bench.device)
    counts = torch.empty(batch, dtype=torch.int32, device=bench.device)

    def make_inputs() -> tuple[Tensor, ...]:
        """Drafts so poor that nearly every row draws from a residual, which reads the most."""
        logits = fp32_logits(bench, batch, DRAFTS + 1, vocabulary)
        q = logits[:, 1:].softmax(2)
        return q, q.argmax(2), logits.softmax(2)

    def ours(q: Tensor, ids: Tensor, p: Tensor) -> None:
        ops.chain_speculative_sampling(q, ids, p, seed, offset, out, counts)

    def check(q: Tensor, ids: Tensor, p: Tensor) -> None:
        ours(q, ids, p)
        rows = (counts == 1).nonzero()[:, 0]
        assert (p[rows, 0, out[rows, 0]] > q[rows, 0, out[rows, 0]]).all()

    bench.compare(
        "chain_speculative_sampling",
        f"{batch}x{vocabulary} drafts={DRAFTS}",
        make_inputs,
        {OURS: ours, "eager": torch_verify, **bench.compiled(torch_verify)},
        check,
        cost_of("chain_speculative_sampling", "draft_probs", "", "target_probs"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    for batch, vocabulary in sizes(bench):
        for filters, peer in FILTERS:
            compare_probs(bench, batch, vocabulary, filters, peer)
        compare_logprobs(bench, batch, vocabulary)
        compare_speculation(bench, batch, vocabulary)
