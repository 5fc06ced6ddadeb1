"""`quantized_linear`, beside our dense product on the same weights in bf16."""

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.product.dense import LLAMA, QWEN, assert_near, name
from infini import ops
from infini.ops import functional

GROUP_SIZE = 128
FORMAT = f"int4_g{GROUP_SIZE}_bf16"


def ours(x: Tensor, packed: Tensor, _: Tensor, out: Tensor) -> None:
    ops.quantized_linear(x, packed, None, None, FORMAT, out)


def dense(x: Tensor, _: Tensor, weight: Tensor, out: Tensor) -> None:
    ops.linear(x, weight, None, out)


def check(x: Tensor, packed: Tensor, weight: Tensor, out: Tensor) -> None:
    ours(x, packed, weight, out)
    assert_near(out, x @ weight.T)


def compare(bench: Bench, rows: int, n: int, k: int) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        codes = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, device=bench.device)
        scales = bench.randn(n, k // GROUP_SIZE)
        packed = functional.pack_weight(codes, scales, source="plain", format=FORMAT, k=k)
        weight = functional.dequantize(packed, format=FORMAT, k=k, dtype=torch.bfloat16)
        return bench.randn(rows, k), packed, weight, bench.randn(rows, n)

    bench.compare(
        "quantized_linear",
        f"{name(rows, n, k, torch.bfloat16)} int4",
        make_inputs,
        {OURS: ours, "own bf16": dense},
        check,
        cost_of("quantized_linear", "input", "packed", "", "out"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    for rows in (1, 16, 512):
        for n, k in LLAMA[1:2] if bench.device == "cpu" else (*LLAMA[1:], QWEN[0]):
            compare(bench, rows, n, k)
