import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops

# n and k: Llama-3-8B's four products, then two of Qwen2-7B's, whose sizes are not powers of two.
LLAMA = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN = ((4608, 3584), (3584, 18944))
ROUTERS = ((32, 2880), (128, 2048), (256, 7168))  # gpt-oss-20b, Qwen3-30B-A3B and DeepSeek-V3.


def name(rows: int, n: int, k: int, dtype: torch.dtype) -> str:
    return f"m{rows} n{n} k{k} {dtype_name(dtype)}"


def assert_near(actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    limit = 1e-5 if actual.dtype == torch.float32 else 1e-2
    if not error < limit:
        raise AssertionError(f"the relative error is {error}, above {limit}")


def our_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    ops.linear(x, weight, None, out)


def compare_linear(bench: Bench, rows: int, n: int, k: int, dtype: torch.dtype) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        return tuple(bench.randn(*shape, dtype=dtype) for shape in ((rows, k), (n, k), (rows, n)))

    def check(x: Tensor, weight: Tensor, out: Tensor) -> None:
        our_linear(x, weight, out)
        assert_near(out, linear(x, weight))

    peer = "eager" if bench.device == "cpu" else "cublas"
    bench.compare(
        "linear",
        name(rows, n, k, dtype),
        make_inputs,
        {OURS: our_linear, peer: lambda x, weight, out: torch.mm(x, weight.T, out=out)},
        check,
        cost_of("linear", "input", "weight", "out"),
        ceiling="read",
    )


def compare_gated(bench: Bench, rows: int, n: int, k: int) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        return tuple(
            bench.randn(*shape) for shape in ((rows, k), (n, k), (rows, n), (rows, n // 2))
        )

    def fused(x: Tensor, weight: Tensor, _: Tensor, out: Tensor) -> None:
        ops.linear_silu_and_mul(x, weight, None, out)

    def unfused(x: Tensor, weight: Tensor, between: Tensor, out: Tensor) -> None:
        ops.linear(x, weight, None, between)
        ops.silu_and_mul(between, out)

    def eager(x: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
        gate, up = linear(x, weight).chunk(2, -1)
        return silu(gate) * up

    def check(*inputs: Tensor) -> None:
        fused(*inputs)
        assert_near(inputs[-1], eager(*inputs))

    bench.compare(
        "linear_silu_and_mul",
        name(rows, n, k, torch.bfloat16),
        make_inputs,
        {OURS: fused, "unfused": unfused, "eager": eager},
        check,
        cost_of("linear_silu_and_mul", "input", "weight", "", "out"),
        ceiling="read",
    )


def compare_matmul(bench: Bench, batch: int, rows: int, n: int, k: int) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        return tuple(bench.randn(batch, *shape) for shape in ((rows, k), (k, n), (rows, n)))

    def check(a: Tensor, b: Tensor, out: Tensor) -> None:
        ops.matmul(a, b, out)
        assert_near(out, a @ b)

    def eager(a: Tensor, b: Tensor, out: Tensor) -> None:
        torch.matmul(a, b, out=out)

    contenders: dict[str, Callable[..., object]] = {OURS: ops.matmul, "eager": eager}
    case = f"{batch} x {name(rows, n, k, torch.bfloat16)}"
    bench.compare(
        "matmul", case, make_inputs, contenders, check, cost_of("matmul", "input", "other", "out")
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for dtype in (torch.bfloat16, torch.float32):
            for rows in (1, 4, 8, 16, 512):
                # The last is SmolLM2-135M's gate and up projection.
                for n, k in (LLAMA[0], LLAMA[3], (3072, 576)):
                    compare_linear(bench, rows, n, k, dtype)
    else:
        for rows in (1, 8, 16, 32, 64, 4096):
            for n, k in LLAMA + QWEN:
                compare_linear(bench, rows, n, k, torch.bfloat16)
        # Narrow weights, then depths that are not whole tiles or whole vectors.
        for rows, (n, k) in itertools.product((1, 64), ((1024, 4096), (4096, 4104), (4096, 4099))):
            compare_linear(bench, rows, n, k, torch.bfloat16)
        for rows, (n, k) in itertools.product((1, 16), ROUTERS):
            compare_linear(bench, rows, n, k, torch.bfloat16)
        for rows in (8, 64):
            compare_linear(bench, rows, *LLAMA[1], torch.float32)
        for rows, (n, k) in itertools.product((512, 4096), LLAMA):
            compare_linear(bench, rows, n, k, torch.float16)
    for rows in (1, 16) if bench.device == "cpu" else (1, 16, 512, 4096):
        compare_gated(bench, rows, *((3072, 576) if bench.device == "cpu" else LLAMA[2]))
    for shape in ((1, 1, 4096, 4096), (1, 512, 2048, 2048), (32, 256, 256, 128)):
        compare_matmul(bench, *shape)
