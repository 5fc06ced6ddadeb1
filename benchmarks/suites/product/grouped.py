"""`grouped_mm` on the gate and up projection of Qwen3-30B-A3B's experts."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.product.dense import assert_near, name
from infini import ops

N, K = 1536, 2048


def eager(x: Tensor, weights: Tensor, ends: Tensor, _: Tensor) -> Tensor:
    return grouped_mm(x, weights, offs=ends)


def check(*inputs: Tensor) -> None:
    ops.grouped_mm(*inputs)
    assert_near(inputs[-1], eager(*inputs))


def compare(bench: Bench, experts: int, rows_each: int) -> None:
    rows = experts * rows_each

    def make_inputs() -> tuple[Tensor, ...]:
        ends = torch.arange(rows_each, rows + 1, rows_each, dtype=torch.int32, device=bench.device)
        return bench.randn(rows, K), bench.randn(experts, N, K).mT, ends, bench.randn(rows, N)

    bench.compare(
        "grouped_mm",
        f"{experts} x {name(rows_each, N, K, torch.bfloat16)}",
        make_inputs,
        {OURS: ops.grouped_mm, "eager": eager},
        check,
        cost_of("grouped_mm", "mat_a", "mat_b", "offs", "out"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    for rows_each in (1, 16, 256):
        compare(bench, 8 if bench.device == "cpu" else 128, rows_each)
