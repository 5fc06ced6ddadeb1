import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops
from infini.ops._records import Cost

VOCABULARY = 128256

Formula = Callable[..., Tensor]


def gated(x: Tensor, _: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def gelu_gated(x: Tensor, _: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate) * up


def gelu_tanh_gated(x: Tensor, _: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def silu_clamp(x: Tensor, _: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate.clamp(max=7)) * up.clamp(-7, 7)


def swigluoai(x: Tensor, _: Tensor) -> Tensor:
    gate, up = x[:, 0::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# By activation: its parameters, and its formula.
GATES: dict[str, tuple[list[float], Formula]] = {
    "gelu": ([], gelu_gated),
    "gelu_tanh": ([], gelu_tanh_gated),
    "silu_clamp": ([7], silu_clamp),
    "swigluoai": ([], swigluoai),
}


def compare(
    bench: Bench,
    name: str,
    case: str,
    make_inputs: Callable[[], tuple[Tensor, ...]],
    ours: Callable[..., object],
    formula: Formula,
) -> None:
    """The last input is the output. `formula` gives the result, there or in a new tensor."""

    def check(*tensors: Tensor) -> None:
        expected = formula(*tensors[:-1], torch.empty_like(tensors[-1]))
        ours(*tensors)
        torch.testing.assert_close(tensors[-1], expected)

    contenders = {OURS: ours, "eager": formula}
    if formula is gated:
        contenders |= bench.compiled(formula)

    def cost(*tensors: Tensor) -> Cost:
        return cost_of(name, "input", "out")(list(tensors[:-1]), tensors[-1])

    bench.compare(name, case, make_inputs, contenders, check, cost)


def compare_all(bench: Bench, tokens: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
    def run(name: str, widths: list[int], ours: Callable[..., object], formula: Formula) -> None:
        compare(
            bench,
            name,
            f"{tokens}x{widths[-1]} {dtype_name(dtype)}",
            lambda: tuple(bench.randn(tokens, width, dtype=dtype) for width in widths),
            ours,
            formula,
        )

    run("add", [hidden] * 3, ops.add, lambda x, y, out: torch.add(x, y, out=out))
    run("mul", [hidden] * 3, ops.mul, lambda x, y, out: torch.mul(x, y, out=out))
    run("silu_and_mul", [2 * inner, inner], ops.silu_and_mul, gated)
    run("relu", [hidden] * 2, ops.relu, lambda x, out: torch.clamp_min(x, 0, out=out))
    run("sigmoid", [hidden] * 2, ops.sigmoid, lambda x, out: torch.sigmoid(x, out=out))
    run(
        "gelu",
        [hidden] * 2,
        lambda x, out: ops.gelu(x, "none", out),
        lambda x, out: torch.ops.aten.gelu.out(x, out=out),
    )
    run(
        "cat",
        [hidden, hidden // 4, hidden // 4, hidden * 3 // 2],
        lambda q, k, v, out: ops.cat([q, k, v], -1, out),
        lambda q, k, v, out: torch.cat([q, k, v], -1, out=out),
    )


def compare_gate(
    bench: Bench, activation: str, tokens: int, width: int, dtype: torch.dtype
) -> None:
    parameters, formula = GATES[activation]

    def make_inputs() -> tuple[Tensor, ...]:
        return tuple(bench.randn(tokens, halves * width, dtype=dtype) for halves in (2, 1))

    def ours(x: Tensor, out: Tensor) -> None:
        ops.act_and_mul(x, activation, parameters, out)

    def check(x: Tensor, out: Tensor) -> None:
        ours(x, out)
        torch.testing.assert_close(out, formula(x.float(), out).to(dtype))

    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ours, "eager": formula, **bench.compiled(formula)}
    case = f"{tokens}x{width} {activation} {dtype_name(dtype)}"
    cost = cost_of("act_and_mul", "input", "out")
    bench.compare("act_and_mul", case, make_inputs, contenders, check, cost)


def compare_cast(bench: Bench, tokens: int) -> None:
    compare(
        bench,
        "cast",
        f"{tokens}x4096 bfloat16 to float32",
        lambda: (bench.randn(tokens, 4096), bench.randn(tokens, 4096, dtype=torch.float32)),
        ops.cast,
        lambda x, out: out.copy_(x),
    )


def compare_embedding(bench: Bench, tokens: int) -> None:
    case = f"{tokens}x4096 bfloat16"
    if not bench.wants("embedding", case):
        return
    weight = bench.randn(VOCABULARY, 4096)
    compare(
        bench,
        "embedding",
        case,
        lambda: (
            torch.randint(VOCABULARY, (tokens,), device=bench.device),
            bench.randn(tokens, 4096),
        ),
        lambda ids, out: ops.embedding(weight, ids, out),
        lambda ids, out: torch.index_select(weight, 0, ids, out=out),
    )


def run(bench: Bench) -> None:
    on_cpu = bench.device == "cpu"
    for tokens in (1, 2048) if on_cpu else (1, 64, 8192):
        for dtype in (torch.float32, torch.bfloat16) if on_cpu else (torch.bfloat16,):
            compare_all(bench, tokens, 4096, 14336, dtype)
            for activation, width in itertools.product(GATES, (768, 2880, 14336)):
                compare_gate(bench, activation, tokens, width, dtype)
        compare_cast(bench, tokens)
        compare_embedding(bench, tokens)
    if on_cpu:
        compare_all(bench, 1500, 2048, 7168, torch.bfloat16)
    else:
        compare_all(bench, 8192, 3584, 18944, torch.bfloat16)
