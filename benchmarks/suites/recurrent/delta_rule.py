"""`gated_delta_rule` with heads of 128 and an fp32 state: beside FLA on a GPU, and beside the
PyTorch code of `transformers` on the CPU."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.bench import OURS, Bench, cost_of
from infini import ops
from infini.ops._records import assert_close
from infini.ops._records.record import values_of
from infini.ops._records.recurrent.delta_rule import Recurrence

DIM = 128
CHECKED_TOKENS = 80  # Of the last sequence: more than a chunk.


class Inputs(NamedTuple):
    """Sequences of one length, whose `q` and `k` are already normalized."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    state: Tensor
    out: Tensor

    def batched(self) -> dict[str, Tensor]:
        names = "q", "k", "v", "g", "beta"
        return {name: getattr(self, name).unflatten(0, (len(self.state), -1)) for name in names}


def make_inputs(bench: Bench, batch: int, length: int, key_heads: int, heads: int) -> Inputs:
    tokens = batch * length
    q, k = (normalize(bench.randn(tokens, key_heads, DIM), dim=-1) for _ in range(2))
    v, beta = bench.randn(tokens, heads, DIM), bench.randn(tokens, heads).sigmoid()
    g = -0.1 * torch.rand(tokens, heads, device=bench.device)
    offsets = torch.arange(batch + 1, device=bench.device).int() * length if length > 1 else None
    state = bench.randn(batch, heads, DIM, DIM, dtype=torch.float32)
    return Inputs(q, k, v, g, beta, offsets, state, torch.empty_like(v))


def ours(x: Inputs) -> None:
    ops.gated_delta_rule(
        *(x.q, x.k, x.v, x.g, x.beta, None, None, x.cu_seqlens, None, None, None),
        *(len(x.q) // len(x.state), None, False, x.state, x.out),
    )


def fla(x: Inputs) -> object:
    module = importlib.import_module("fla.ops.gated_delta_rule")
    options = {"initial_state": x.state, "output_final_state": True, "state_v_first": True}
    if x.cu_seqlens is not None:
        return module.chunk_gated_delta_rule(**x.batched(), **options)
    step = module.fused_recurrent.fused_recurrent_gated_delta_rule_fwd
    return step(**x.batched(), **options, scale=DIM**-0.5, inplace_final_state=True)


@functools.cache
def stock_function(form: str) -> Callable[..., object]:
    qwen = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    # The wrapper prefers FLA where that is installed.
    function: Callable[..., object] = inspect.unwrap(
        getattr(qwen, f"torch_{form}_gated_delta_rule")
    )
    return function


def transformers(x: Inputs) -> object:
    q, k, *rest = x.batched().values()
    q, k = (heads.repeat_interleave(x.v.shape[1] // x.q.shape[1], 2) for heads in (q, k))
    function = stock_function("recurrent" if x.cu_seqlens is None else "chunk")
    # The states are square, so these serve in its own order, without a slow transposed view.
    return function(q, k, *rest, initial_state=x.state, output_final_state=True)


def check(x: Inputs) -> None:
    head = {name: values[-1, :CHECKED_TOKENS].cpu() for name, values in x.batched().items()}
    head |= {"state": x.state[-1:].to("cpu", copy=True), "out": head["v"]}
    head["cu_seqlens"] = torch.tensor([0, len(head["q"])])
    expected = Recurrence(values_of("gated_delta_rule", {**head, "use_qk_l2norm": False}))
    ours(x)
    out = x.out.unflatten(0, (len(x.state), -1))[-1, :CHECKED_TOKENS]
    assert_close(out, expected.out, scale=expected.out_size)


def unpacked(function: Callable[[Inputs], object]) -> Callable[..., object]:
    return lambda *inputs: function(Inputs(*inputs))


def compare(bench: Bench, batch: int, length: int, key_heads: int = 16, heads: int = 32) -> None:
    peer = transformers if bench.device == "cpu" else fla
    contenders = {OURS: unpacked(ours)}
    if importlib.util.find_spec(peer.__name__) is not None:
        contenders[peer.__name__] = unpacked(peer)
    bench.compare(
        "gated_delta_rule",
        f"{batch}x{length} heads {key_heads}/{heads}",
        lambda: make_inputs(bench, batch, length, key_heads, heads),
        contenders,
        unpacked(check),
        cost_of("gated_delta_rule", *Inputs._fields),
    )


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        for batch, length in (1, 1), (16, 1), (1, 512):
            compare(bench, batch, length)
        return
    for batch, length in (1, 1), (8, 1), (64, 1), (256, 1), (1, 512), (1, 8192), (8, 1024):
        compare(bench, batch, length)
    for key_heads, heads in (16, 48), (2, 8):
        for batch, length in (1, 1), (64, 1), (1, 8192):
            compare(bench, batch, length, key_heads, heads)
