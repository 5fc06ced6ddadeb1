import functools

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from benchmarks.suites.sampling._cases import fp32_logits, sizes
from infini import ops

TOP_P, MIN_P = 0.9, 0.05


def sorted_and_filtered(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The probabilities that the filters leave, in descending order, and their ids."""
    values, ids = logits.float().sort(descending=True)
    probabilities = values[:, : k or None].softmax(-1)
    before = probabilities.cumsum(-1) - probabilities
    return probabilities.masked_fill(before >= TOP_P, 0), ids


def sample_by_sorting(logits: Tensor, _: Tensor, k: int) -> Tensor:
    probabilities, ids = sorted_and_filtered(logits, k)
    running = probabilities.cumsum(-1)
    goals = running[:, -1:] * torch.rand_like(running[:, -1:])
    return ids.gather(1, torch.searchsorted(running, goals))


def compare(
    bench: Bench, batch: int, vocabulary: int, k: int, dtype: torch.dtype, spread: float = 1
) -> None:
    top_k = torch.full((batch,), k, device=bench.device) if k else None
    top_p = torch.full((batch,), TOP_P, device=bench.device)

    def make_inputs() -> tuple[Tensor, ...]:
        out = torch.empty(batch, dtype=torch.int32, device=bench.device)
        return bench.randn(batch, vocabulary, dtype=dtype) * spread, out

    def ours(logits: Tensor, out: Tensor) -> None:
        ops.top_k_top_p_sample_infinilm(logits, top_k, top_p, 1, 0, out)

    def check(logits: Tensor, out: Tensor) -> None:
        ours(logits, out)
        probabilities, ids = sorted_and_filtered(logits, k)
        last_kept = ids.gather(1, probabilities.count_nonzero(-1)[:, None] - 1)
        assert (logits.gather(1, out[:, None].long()) >= logits.gather(1, last_kept)).all()

    filters = f"k={k} p={TOP_P}" if k else f"p={TOP_P}"
    if spread != 1:
        filters += f" std={spread}"
    bench.compare(
        "top_k_top_p_sample",
        f"{batch}x{vocabulary} {dtype_name(dtype)} {filters}",
        make_inputs,
        {OURS: ours, "sort": functools.partial(sample_by_sorting, k=k)},
        check,
        cost_of("top_k_top_p_sample_infinilm", "logits", "out"),
        ceiling="read",
    )


def compare_min_p(bench: Bench, batch: int, vocabulary: int, k: int) -> None:
    """Against the same call without it. The time depends on the draw, so each input has its own."""
    top_k = torch.full((batch,), k, device=bench.device) if k else None
    top_p, min_p, temperature = (
        torch.full((batch,), value, device=bench.device) for value in (TOP_P, MIN_P, 1.0)
    )
    seed = torch.tensor([1], device=bench.device)
    out = torch.empty(batch, dtype=torch.int32, device=bench.device)

    def make_inputs() -> tuple[Tensor, ...]:
        return fp32_logits(bench, batch, vocabulary), torch.randint_like(seed, 2**32)

    def sample(logits: Tensor, offset: Tensor, min_p: Tensor | None = min_p) -> None:
        ops.top_k_top_p_sample_infinilm(logits, top_k, top_p, min_p, temperature, seed, offset, out)

    def check(logits: Tensor, offset: Tensor) -> None:
        sample(logits, offset)
        drawn = logits.gather(1, out[:, None].long())[:, 0]
        assert ((drawn - logits.amax(1)).exp() > 0.999 * MIN_P).all()

    bench.compare(
        "top_k_top_p_sample",
        f"{batch}x{vocabulary} {f'k={k} ' if k else ''}p={TOP_P} min_p={MIN_P}",
        make_inputs,
        {OURS: sample, "without min-p": functools.partial(sample, min_p=None)},
        check,
        cost_of("top_k_top_p_sample_infinilm", "logits"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    for k in (50, 0):
        for batch in (1, 8) if bench.device == "cpu" else (1, 64, 256):
            compare(bench, batch, 128256, k, torch.float32)
        for batch, vocabulary in sizes(bench):
            compare_min_p(bench, batch, vocabulary, k)
        compare(bench, 1, 50257, k, torch.bfloat16)
        if bench.device != "cpu":
            compare(bench, 8, 151936, k, torch.bfloat16)
    if bench.device != "cpu":
        for spread in (0.1, 6):  # A flat distribution, and a peaked one.
            compare(bench, 256, 128256, 0, torch.float32, spread)
