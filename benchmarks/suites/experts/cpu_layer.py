"""`fused_experts` on the CPU.

The peer "dense" is our own feed-forward block with the same arithmetic: every token through the
same `top_k` experts, joined. With one token it also reads as many bytes.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.experts._weights import Model
from benchmarks.suites.product.dense import assert_near
from infini.ops import functional

# To save memory and time, Mixtral has a quarter of its inner size.
MODELS = (
    Model("granite-1b", 1024, 512, 32, 8),
    Model("qwen3-30b", 2048, 768, 128, 8),
    Model("mixtral/4", 4096, 3584, 8, 2),
)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
TOKENS = 1, 16, 512
LEAST_BYTES = 1e9  # Of the weights that calls take turns on, so that no cache holds them.


def eager(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, places = (ids == expert).nonzero().T
        gate, up = linear(x[tokens], w1[expert]).chunk(2, -1)
        results = linear(silu(gate) * up, w2[expert]) * weights[tokens, places, None]
        out.index_add_(0, tokens, results.to(x.dtype))
    return out


def dense(x: Tensor, w1: Tensor, w2: Tensor, _: Tensor, ids: Tensor) -> object:
    first = int(ids[0].min()) // ids.shape[1] * ids.shape[1]
    gate_up, down = (w[first : first + ids.shape[1]] for w in (w1, w2))
    inner = functional.linear_silu_and_mul(x, gate_up.flatten(0, 1))
    return functional.linear(inner, down.view(x.shape[1], -1))


def compare(bench: Bench, model: Model, case: str, layers: list[list[Tensor]], tokens: int) -> None:
    # One token takes each run of `top_k` experts of each layer in turn.
    firsts = range(0, model.experts, model.top_k) if tokens == 1 else [0]
    calls = []
    for first, (w1, w2) in itertools.product(firsts, layers):
        merits = torch.rand(tokens, model.experts)
        merits[0, first : first + model.top_k] += 1
        chosen, ids = merits.topk(model.top_k)
        x = bench.randn(tokens, model.hidden, dtype=w1.dtype)
        calls.append((x, w1, w2, chosen.softmax(-1), ids))

    def check(index: int) -> None:
        few = [x if x.ndim == 3 else x[:4] for x in calls[index]]
        assert_near(functional.fused_experts(*calls[index])[:4], eager(*few))

    contenders = {OURS: functional.fused_experts, "dense": dense}
    if not bench.quick:
        contenders["eager"] = eager
    cost = cost_of("fused_experts", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "out")
    indices = itertools.cycle(range(len(calls)))
    bench.compare(
        "fused_experts",
        case,
        lambda: (next(indices),),
        {name: lambda i, run=run: run(*calls[i]) for name, run in contenders.items()},
        check,
        lambda i: cost(*calls[i], calls[i][0]),
        ceiling="read",
        most_input_sets=len(calls) if tokens < TOKENS[-1] else 1,
    )


def random_layers(bench: Bench, model: Model, dtype: torch.dtype) -> list[list[Tensor]]:
    shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
    layer = [bench.randn(model.experts, n, k, dtype=dtype).mul_(k**-0.5) for n, k in shapes]
    copies = int(LEAST_BYTES // sum(w.nbytes for w in layer))
    return [layer, *([w.clone() for w in layer] for _ in range(copies))]


def run(bench: Bench) -> None:
    if bench.device != "cpu":
        return
    for model, (kind, dtype) in itertools.product(MODELS, DTYPES.items()):
        layers: list[list[Tensor]] = []
        for tokens in TOKENS:
            if bench.wants("fused_experts", case := f"{model.name} {kind} t{tokens}"):
                layers = layers or random_layers(bench, model, dtype)
                compare(bench, model, case, layers, tokens)
