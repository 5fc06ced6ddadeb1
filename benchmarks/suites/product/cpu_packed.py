"""`quantized_linear` on the CPU in GGUF's formats, at the shapes of Llama-3.2-1B."""

import itertools
from typing import cast

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.product.dense import assert_near
from infini import ops
from infini.ops import functional
from infini.ops._records.product.checkpoints import random_weight

FORMATS = ("q8_0", "q4_0", "q4_k", "q6_k")
SHAPES = ((16384, 2048), (2048, 8192))
ROWS = (1, 4, 32, 512)
DISTINCT_ROWS = 64


def random_blocks(format: str, n: int, k: int) -> Tensor:
    rows = cast(Tensor, random_weight(format, (DISTINCT_ROWS, k)).stored["weight"])
    return rows.repeat(n // DISTINCT_ROWS, 1)


def compare_packing(bench: Bench, format: str, n: int, k: int) -> None:
    def make_inputs() -> tuple[Tensor, Tensor]:
        row_size = ops.packed_row_size(format, n, k, "cpu")
        return random_blocks(format, n, k), torch.zeros(n, row_size, dtype=torch.uint8)

    def ours(blocks: Tensor, packed: Tensor) -> None:
        ops.pack_weight(blocks, None, None, None, None, "gguf", format, k, packed)

    def copy(blocks: Tensor, packed: Tensor) -> None:
        packed.view(-1)[: blocks.numel()].copy_(blocks.view(-1))

    def check(blocks: Tensor, packed: Tensor) -> None:
        ours(blocks, packed)
        weights = functional.dequantize(packed, format=format, k=k)
        torch.testing.assert_close(weights[-DISTINCT_ROWS:], weights[:DISTINCT_ROWS])

    contenders = {OURS: ours, "plain copy": copy}
    bench.compare("pack_weight", f"n{n} k{k} {format}", make_inputs, contenders, check)


def compare(bench: Bench, format: str, quantize_input: bool, rows: int, n: int, k: int) -> None:
    case = f"m{rows} n{n} k{k} {format}{' int8 input' if quantize_input else ''}"
    if not bench.wants("quantized_linear", case):
        return
    packed = functional.pack_weight(random_blocks(format, n, k), source="gguf", format=format, k=k)

    def ours(x: Tensor, packed: Tensor, out: Tensor) -> None:
        ops.quantized_linear(x, packed, None, None, format, quantize_input, out=out)

    def check(x: Tensor, packed: Tensor, out: Tensor) -> None:
        ours(x, packed, out)
        first = functional.dequantize(packed, torch.arange(DISTINCT_ROWS), format=format, k=k)
        assert_near(out[:, -DISTINCT_ROWS:], x.float() @ first.T)

    bench.compare(
        "quantized_linear",
        case,
        lambda: (bench.randn(rows, k), packed.clone(), bench.randn(rows, n)),
        {OURS: ours},
        check,
        cost_of("quantized_linear", "input", "packed", "out"),
        ceiling="read",
    )


def run(bench: Bench) -> None:
    if bench.device != "cpu":
        return
    for format, (n, k) in itertools.product(FORMATS, SHAPES):
        compare_packing(bench, format, n, k)
        for quantize_input, rows in itertools.product((True, False), ROWS):
            compare(bench, format, quantize_input, rows, n, k)
