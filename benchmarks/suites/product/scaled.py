"""`cutlass_scaled_mm` on fp8 and int8, beside PyTorch and the kernels that vLLM deploys."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.product.dense import LLAMA, assert_near
from infini import ops
from infini.ops._records.product.reference import SCALE_BLOCK, scaled

# n and k from DeepSeek-V3, gpt-oss and Qwen2-7B. Some are no multiple of 128.
OTHERS = ((2112, 7168), (7168, 2048), (2880, 2880), (3584, 18944))
FEW_ROWS, MANY_ROWS = 64, 4096

# Takes `a`, `b`, their scales and `out`. It returns its result, unless that is in `out`.
Product = Callable[..., Tensor | None]


def cases() -> Iterator[tuple[str, int, int, int]]:
    """The kind of factors and scales, the rows, n and k."""
    for rows in (1, 16, FEW_ROWS, 256, MANY_ROWS):
        for kind, (n, k) in itertools.product(("block", "row", "tensor", "int8"), LLAMA):
            yield kind, rows, n, k
    for rows, (n, k) in itertools.product((16, 256, MANY_ROWS), OTHERS):
        yield "block", rows, n, k


def make_inputs(bench: Bench, kind: str, rows: int, n: int, k: int) -> tuple[Tensor, ...]:
    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device=bench.device) + 0.5

    def factor(lines: int) -> Tensor:
        values = bench.randn(lines, k)
        return (values * 20).to(torch.int8) if kind == "int8" else values.to(torch.float8_e4m3fn)

    if kind == "block":
        # DeepGEMM would first copy any other layout: column-major, with the rows padded to 4.
        depth_blocks, column_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
        scale_a = scales(depth_blocks, rows + -rows % 4).T[:rows]
        scale_b = scales(column_blocks, depth_blocks).T
    elif kind == "tensor":
        scale_a, scale_b = scales(1, 1), scales(1, 1)
    else:
        scale_a, scale_b = scales(rows, 1), scales(1, n)
    return factor(rows), factor(n).T, scale_a, scale_b, bench.randn(rows, n)


def ours(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> None:
    ops.cutlass_scaled_mm(a, b, scale_a, scale_b, None, out.dtype, out)


def torch_int8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor:
    return (torch._int_mm(a, b) * scale_a * scale_b).to(out.dtype)


def torch_fp8(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor, is_fast: bool = False
) -> Tensor:
    return torch._scaled_mm(
        a, b, scale_a, scale_b, out_dtype=out.dtype, use_fast_accum=is_fast, out=out
    )


def torch_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor:
    types = functional.ScalingType
    scales = scale_a, types.BlockWise1x128, scale_b, types.BlockWise128x128
    return functional.scaled_mm(a, b, *scales, output_dtype=out.dtype)


@functools.cache
def from_vllm(module: str, name: str) -> Product:
    function: Product = getattr(importlib.import_module(f"vllm.{module}"), name)
    return function


def cutlass(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor | None:
    return from_vllm("_custom_ops", "cutlass_scaled_mm")(a, b, scale_a, scale_b, out.dtype)


def deepgemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> None:
    from_vllm("utils.deep_gemm", "fp8_gemm_nt")((a, scale_a), (b.T, scale_b.T), out)


def peers_of(bench: Bench, kind: str, rows: int, n: int, k: int) -> dict[str, Product]:
    peers: dict[str, Product] = {}
    has_whole_blocks = rows % 4 == 0 and n % SCALE_BLOCK == 0 and k % SCALE_BLOCK == 0
    if kind == "int8":
        # On a GPU it takes no fewer rows, and on a CPU without VNNI more take minutes.
        if rows > 16 and (bench.device != "cpu" or rows <= FEW_ROWS):
            peers["torch"] = torch_int8
    elif kind != "block":
        peers["torch"] = torch_fp8
        if rows <= FEW_ROWS:  # With more rows, it buys its speed with accuracy.
            peers["torch fast"] = functools.partial(torch_fp8, is_fast=True)
    elif has_whole_blocks:
        peers["torch"] = torch_blocks
    if bench.has_vllm:
        if kind != "block" or has_whole_blocks:
            peers["cutlass"] = cutlass
        if kind == "block":
            peers["deepgemm"] = deepgemm
    return peers


def compare(bench: Bench, kind: str, rows: int, n: int, k: int) -> None:
    case = f"m{rows} n{n} k{k} {kind if kind == 'int8' else f'fp8 by {kind}'}"
    if not bench.wants("cutlass_scaled_mm", case):
        return
    inputs = a, b, scale_a, scale_b, out = make_inputs(bench, kind, rows, n, k)
    expected = scaled(a, scale_a).float() @ scaled(b, scale_b).float()

    def verify(product: Product) -> None:
        out.fill_(torch.nan)
        result = product(*inputs)
        assert_near(out if result is None else result, expected)

    contenders: dict[str, Product] = {OURS: ours}
    for name, peer in peers_of(bench, kind, rows, n, k).items():
        try:
            verify(peer)
            contenders[name] = peer
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            print(f"{name} is left out of {case}: {str(error).partition(chr(10))[0]}")

    bench.compare(
        "cutlass_scaled_mm",
        case,
        functools.partial(make_inputs, bench, kind, rows, n, k),
        contenders,
        lambda *_: verify(ours),
        cost_of("cutlass_scaled_mm", "a", "b", "scale_a", "scale_b", "out"),
        ceiling="read",
        heats=rows >= MANY_ROWS,
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for rows in (32, 512):
            compare(bench, "int8", rows, 4096, 4096)
        return
    for case in cases():
        compare(bench, *case)
