import functools

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops

EXPERTS, TOP_K, HIDDEN, BLOCK_SIZE = 128, 8, 2048, 64  # Qwen3-30B-A3B


def torch_route(logits: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, torch.float32).topk(TOP_K)
    return weights / weights.sum(-1, keepdim=True), ids


def our_route(logits: Tensor, *outputs: Tensor) -> None:
    weights, ids, sources = outputs
    ops.topk_softmax(logits, None, None, True, weights, ids, sources)


def check_route(logits: Tensor, *outputs: Tensor) -> None:
    our_route(logits, *outputs)
    torch.testing.assert_close(outputs[0], torch_route(logits)[0])


def torch_sum(terms: Tensor, out: Tensor) -> Tensor:
    return torch.sum(terms, 1, out=out)


def check_sum(terms: Tensor, out: Tensor) -> None:
    ops.moe_sum(terms, out)
    torch.testing.assert_close(out, terms.sum(1))


def torch_sort(ids: Tensor, *_: Tensor) -> Tensor:
    """Only the sort, without the padding."""
    return ids.flatten().argsort(stable=True)


def our_align(ids: Tensor, positions: Tensor, experts: Tensor, padded_size: Tensor) -> None:
    ops.moe_align_block_size(ids, None, EXPERTS, BLOCK_SIZE, positions, experts, padded_size)


def check_align(ids: Tensor, positions: Tensor, experts: Tensor, padded_size: Tensor) -> None:
    our_align(ids, positions, experts, padded_size)
    assert torch.equal(positions[positions < ids.numel()].long(), torch_sort(ids))


def compare(bench: Bench, tokens: int) -> None:
    def integers(*shape: int) -> Tensor:
        return torch.randint(EXPERTS, shape, dtype=torch.int32, device=bench.device)

    def route_inputs(dtype: torch.dtype) -> tuple[Tensor, ...]:
        weights = bench.randn(tokens, TOP_K, dtype=torch.float32)
        return bench.randn(tokens, EXPERTS, dtype=dtype), weights, *integers(2, tokens, TOP_K)

    def sum_inputs() -> tuple[Tensor, ...]:
        return bench.randn(tokens, TOP_K, HIDDEN), bench.randn(tokens, HIDDEN)

    def align_inputs() -> tuple[Tensor, ...]:
        room = tokens * TOP_K + EXPERTS * BLOCK_SIZE
        return integers(tokens, TOP_K), integers(room), integers(room // BLOCK_SIZE), integers(1)

    case = f"{tokens} tokens, {TOP_K} of {EXPERTS}"
    contenders = {OURS: our_route, "eager": torch_route, **bench.compiled(torch_route)}
    for dtype in (torch.bfloat16, torch.float32):
        inputs = functools.partial(route_inputs, dtype)
        name = f"{case} {dtype_name(dtype)}"
        bench.compare("topk_softmax", name, inputs, contenders, check_route)
    contenders = {OURS: ops.moe_sum, "eager": torch_sum}
    bench.compare(
        "moe_sum", case, sum_inputs, contenders, check_sum, cost_of("moe_sum", "input", "output")
    )
    contenders = {OURS: our_align, "argsort": torch_sort}
    bench.compare("moe_align_block_size", case, align_inputs, contenders, check_align)


def run(bench: Bench) -> None:
    for tokens in (1, 2048) if bench.device == "cpu" else (1, 64, 8192):
        compare(bench, tokens)
