"""`fused_experts`, from the ids and their weights to the summed output, on a GPU.

A skewed routing sends every other token to one expert. With the router, a call also has the
router's product and the top-k.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from benchmarks.bench import OURS, Bench
from benchmarks.suites.experts._peers import Peer, peers_for
from benchmarks.suites.experts._weights import Model, Routed, Weights, random_weights
from infini import ops
from infini.ops._records import Cost

QWEN = Model("qwen3-30b", 2048, 768, 128, 8)
MIXTRAL = Model("mixtral", 4096, 14336, 8, 2)
GPT_OSS = Model("gpt-oss-20b", 2880, 2880, 32, 4)
OTHERS = (
    GPT_OSS,
    Model("deepseek-v2-lite", 2048, 1408, 64, 6),
    Model("gemma4-26b", 2816, 704, 128, 8),
    Model("qwen3.5-35b", 2048, 512, 256, 8),
)
MANY_TOKENS = 4096
# Calls take turns on this many copies of a layer, so that none finds an expert in the L2.
COPIES = 3
CALLS = 3 * COPIES


class Case(NamedTuple):
    model: Model
    kind: str
    tokens: int
    variant: str = ""  # Or "skewed", or "with router".
    has_peers: bool = False

    def __str__(self) -> str:
        return f"{self.model.name} {self.kind} t{self.tokens} {self.variant}".rstrip()


def cases() -> Iterator[Case]:
    for model, kind in itertools.product((QWEN, MIXTRAL), ("bf16", "fp8")):
        for tokens in (1, 16, 256, MANY_TOKENS):
            yield Case(model, kind, tokens, has_peers=True)
            yield Case(model, kind, tokens, "skewed" if tokens > 1 else "with router")
    for kind, tokens in itertools.product(("int4", "mxfp4"), (1, 4, 16, 64, 256)):
        yield Case(GPT_OSS, kind, tokens, has_peers=True)
    for model, kind in itertools.product(OTHERS, ("bf16", "fp8")):
        for tokens in (1, 16, 256, MANY_TOKENS):
            yield Case(model, kind, tokens)


def copies_of_layer(bench: Bench, model: Model, kind: str) -> list[tuple[Weights, Weights]]:
    w1 = random_weights(bench, kind, model.experts, 2 * model.inner, model.hidden)
    w2 = random_weights(bench, kind, model.experts, model.hidden, model.inner)
    return [(w1, w2), *((w1.clone(), w2.clone()) for _ in range(COPIES - 1))]


def route(bench: Bench, case: Case, w1: Weights, w2: Weights) -> Routed:
    merits = torch.rand(case.tokens, case.model.experts, device=bench.device)
    if case.variant == "skewed":
        merits[::2, 0], merits[1::2, 0] = 2, -1
    chosen, ids = merits.topk(case.model.top_k)
    tokens = bench.randn(case.tokens, case.model.hidden)
    return Routed(tokens, w1, w2, chosen.softmax(-1), ids.int())


def ours(call: Routed) -> Callable[[], Tensor]:
    w1, w2, out = call.w1, call.w2, torch.empty_like(call.tokens)
    scales = (None, None) if w1.format else (w1.scales, w2.scales)
    tensors = call.tokens, w1.values, w2.values, call.weights, call.ids, None, None, None, *scales

    def run() -> Tensor:
        ops.fused_experts(*tensors, "silu", [], w1.format, w2.format, False, out)
        return out

    return run


def ours_with_router(call: Routed) -> Callable[[], Tensor]:
    (tokens, hidden), experts = call.tokens.shape, len(call.w1.values)
    router = torch.randn(experts, hidden, device=call.tokens.device).bfloat16() * hidden**-0.5
    logits, sources = call.tokens.new_empty(tokens, experts), torch.empty_like(call.ids)
    layer = ours(call)

    def run() -> Tensor:
        ops.linear(call.tokens, router, None, logits)
        ops.topk_softmax(logits, None, None, True, call.weights, call.ids, sources)
        return layer()

    return run


def reference(call: Routed) -> Tensor:
    out = torch.zeros_like(call.tokens, dtype=torch.float32)
    for expert in call.ids.unique().tolist():
        tokens, places = (call.ids == expert).nonzero().T
        gate, up = (call.tokens[tokens].float() @ call.w1.of_expert(expert).T).chunk(2, -1)
        results = (silu(gate) * up) @ call.w2.of_expert(expert).T
        out[tokens] += results * call.weights[tokens, places, None]
    return out


def cost(calls: list[Routed]) -> Cost:
    """The mean of the calls. Only the chosen experts' weights count as bytes."""
    tokens, w1, w2, _, ids = calls[0]
    chosen = statistics.mean(len(call.ids.unique()) for call in calls)
    expert_bytes = w1.values[0].nbytes + w2.values[0].nbytes
    return Cost(round(chosen * expert_bytes) + 2 * tokens.nbytes, 6 * ids.numel() * w1.k * w2.k)


def compare(bench: Bench, case: Case, layers: list[tuple[Weights, Weights]]) -> None:
    calls = [route(bench, case, *layers[i % COPIES]) for i in range(CALLS)]
    contenders: dict[str, Peer] = {
        OURS: ours_with_router if case.variant == "with router" else ours
    }
    if case.has_peers:
        contenders |= peers_for(bench, case.model, case.kind, case.tokens)
    ready = [{name: prepare(call) for name, prepare in contenders.items()} for call in calls]

    def check(_: int) -> None:
        results = {name: run() for name, run in ready[0].items()}
        expected = reference(calls[0])
        # The reference does not round the inputs of fp8 products, which keep 4 bits.
        limit = 8e-2 if case.kind == "fp8" else 1.5e-2
        for name, result in results.items():
            error = (result - expected).norm() / expected.norm()
            if not error < limit:
                raise AssertionError(f"{name} has a relative error of {error}, above {limit}")

    indices = itertools.cycle(range(CALLS))
    bench.compare(
        "fused_experts",
        str(case),
        lambda: (next(indices),),
        {name: functools.partial(lambda name, i: ready[i][name](), name) for name in contenders},
        check,
        lambda _: cost(calls),
        ceiling="read",
        heats=case.tokens >= MANY_TOKENS,
        most_input_sets=CALLS,
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        return
    layers_of = functools.lru_cache(maxsize=1)(functools.partial(copies_of_layer, bench))
    for case in cases():
        if bench.wants("fused_experts", str(case)):
            compare(bench, case, layers_of(case.model, case.kind))
