"""The batches that a server sends: one causal call on shuffled 16-token pages.

The peer is FlashAttention-3 on a GPU, and PyTorch's attention for each sequence on the CPU.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import flash_attention_3
from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from benchmarks.suites.attention._batches import lengths, shuffled_table
from infini import ops

PAGE = 16
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

Sequence = tuple[int, int]  # Its queries and its keys.


@dataclasses.dataclass
class Case:
    name: str
    sequences: list[Sequence]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    value_dim: int | None = None
    window: int | None = None
    softcap: float = 0.0
    dtype: torch.dtype = BF16
    has_fp8_cache: bool = False
    has_fp8_queries: bool = False

    def __str__(self) -> str:
        dims = f"d{self.dim}" + (f"/{self.value_dim}" if self.value_dim else "")
        text = f"{self.name} h{self.heads}/{self.kv_heads} {dims}"
        text += f" window{self.window}" if self.window else ""
        text += " softcap" if self.softcap else ""
        text += " fp8" if self.has_fp8_queries else " fp8-cache" if self.has_fp8_cache else ""
        return text + ("" if self.dtype == BF16 else f" {dtype_name(self.dtype)}")

    def visible(self, queries: int, keys: int, device: str) -> Tensor:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
        return seen.triu(keys - queries - self.window + 1) if self.window else seen


class Batch:
    """A case's indices, and each contender's call of `q`, `k`, `v` and `out`."""

    def __init__(self, bench: Bench, case: Case) -> None:
        self.bench, self.case = bench, case
        self.queries, self.keys = map(list, zip(*case.sequences, strict=True))
        self.first_queries = [0, *itertools.accumulate(self.queries)]
        self.first_pages = [0, *itertools.accumulate(-(-keys // PAGE) for keys in self.keys)]
        self.cu_seqlens_q, self.seqused_k = (
            torch.tensor(values, dtype=torch.int32, device=bench.device)
            for values in (self.first_queries, self.keys)
        )
        self.options: dict[str, Any] = {
            "block_table": shuffled_table(self.seqused_k, PAGE),
            "window_size": [case.window - 1, 0] if case.window else [-1, -1],
            "softcap": case.softcap,
        }
        self.one = torch.ones(1, device=bench.device)

    def make_inputs(self) -> tuple[Tensor, ...]:
        case, value_dim = self.case, self.case.value_dim or self.case.dim
        cache = self.first_pages[-1], PAGE, case.kv_heads
        q = self.bench.randn(sum(self.queries), case.heads, case.dim, dtype=case.dtype)
        k, v = (self.bench.randn(*cache, dim, dtype=case.dtype) for dim in (case.dim, value_dim))
        out = q.new_empty(len(q), case.heads, value_dim)
        if case.has_fp8_cache:
            k, v = k.to(FP8), v.to(FP8)
        return q.to(FP8) if case.has_fp8_queries else q, k, v, out

    def ours(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        ops.flash_attn_varlen_func(
            *(q, k, v, self.cu_seqlens_q, None),
            alibi_slopes=None,
            max_seqlen_q=max(self.queries),
            max_seqlen_k=max(self.keys),
            causal=True,
            out=out,
            seqused_k=self.seqused_k,
            q_scale=self.one if q.dtype == FP8 else None,
            k_scale=self.one,
            v_scale=self.one,
            **self.options,
        )

    def check(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        """The last head of the first and the last sequence."""
        self.ours(q, k, v, out)
        for index in (0, len(self.keys) - 1):
            queries, keys = self.case.sequences[index]
            rows = slice(*self.first_queries[index : index + 2])
            pages = self.options["block_table"][index].long()
            key, value = (x[:, :, -1].float()[pages].flatten(0, 1)[:keys] for x in (k, v))
            scores = q[rows, -1].float() @ key.T * self.case.dim**-0.5
            if self.case.softcap:
                scores = self.case.softcap * torch.tanh(scores / self.case.softcap)
            hidden = ~self.case.visible(queries, keys, self.bench.device)
            expected = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value
            # With fp8 queries the weights may be rounded to fp8 too.
            bound = 0.05 if q.dtype == FP8 else 0.01
            assert (out[rows, -1] - expected).norm() < bound * expected.norm()

    def flash_attention_3(self) -> dict[str, Callable[..., object]]:
        """It takes an fp8 cache only with fp8 queries."""
        q, _, v, _ = self.make_inputs()
        q, options = q.to(v.dtype), dict(self.options)
        if v.dtype == FP8:
            ones = self.one.expand(len(self.keys), self.case.kv_heads)
            options |= {"q_descale": ones, "k_descale": ones, "v_descale": ones}

        def contender(call: Callable[..., object]) -> Callable[..., object]:
            return lambda own_q, k, v, out: call(
                own_q if own_q.dtype == v.dtype else q, k, v, out=out
            )

        calls = flash_attention_3.paged(q, v, self.cu_seqlens_q, self.seqused_k, **options)
        return {name: contender(call) for name, call in calls.items()}

    def own_bf16(self) -> Callable[..., None]:
        case = dataclasses.replace(self.case, has_fp8_cache=False)
        _, k, v, _ = Batch(self.bench, case).make_inputs()
        return lambda q, _k, _v, out: self.ours(q, k, v, out)

    def sdpa(self) -> Callable[..., None]:
        """Reads the same memory as a contiguous cache, which is all that its time depends on."""
        masks = [
            self.case.visible(queries, keys, self.bench.device) if 1 < queries < keys else None
            for queries, keys in self.case.sequences
        ]

        def call(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> None:
            for index, (queries, keys) in enumerate(self.case.sequences):
                query = q[slice(*self.first_queries[index : index + 2])].transpose(0, 1)[None]
                key, value = (
                    x[self.first_pages[index] :]
                    .view(-1)[: keys * x[0, 0].numel()]
                    .view(1, self.case.kv_heads, keys, -1)
                    for x in (k, v)
                )
                scaled_dot_product_attention(
                    query, key, value, masks[index], is_causal=queries == keys, enable_gqa=True
                )

        return call


def compare(bench: Bench, case: Case) -> None:
    if not bench.wants("server_attention", str(case)):
        return
    batch = Batch(bench, case)
    is_prefill = min(batch.queries) > 1
    contenders: dict[str, Callable[..., object]] = {OURS: batch.ours}
    if bench.device == "cpu":
        contenders["sdpa"] = batch.sdpa()
    elif case.has_fp8_cache and not case.has_fp8_queries and is_prefill:
        contenders["own bf16"] = batch.own_bf16()
    elif bench.has_vllm:
        contenders |= batch.flash_attention_3()
    ends = torch.tensor([0, *itertools.accumulate(batch.keys)])
    options = {"cu_seqlens_q": batch.cu_seqlens_q, "cu_seqlens_k": ends, "causal": True}
    cost = None if case.window else cost_of("flash_attn_varlen_func", *"qkv", "out", **options)
    inputs, check = batch.make_inputs, batch.check
    bench.compare("server_attention", str(case), inputs, contenders, check, cost, ceiling="read")


def decodes(count: int, shortest: int, longest: int, queries: int = 1) -> list[Sequence]:
    return [(queries, keys) for keys in lengths(count, shortest, longest)]


def prompts(count: int, shortest: int, longest: int) -> list[Sequence]:
    return [(keys, keys) for keys in lengths(count, shortest, longest)]


DECODE, PROMPT = decodes(64, 300, 4200), [(4096, 4096)]
HEADLINE = [
    Case("decode", DECODE),
    Case("decode+512x4096", [*DECODE, (512, 4096)]),
    Case("decode+40x3000", [*DECODE, (40, 3000)]),
    Case("64x32768", [(64, 32768)]),
    Case("decode-of-4", decodes(64, 300, 4200, queries=4)),
    Case("64-prompts", prompts(64, 20, 220)),
    Case("256-decodes", decodes(256, 200, 600)),
    Case("decode", DECODE, has_fp8_cache=True),
    Case("2048x8192", [(2048, 8192)], has_fp8_cache=True, has_fp8_queries=True),
    Case("decode", DECODE, heads=64, dim=64, window=128),
    Case("prompt", PROMPT, heads=64, dim=64, window=128),
    Case("prompt", PROMPT, heads=16, dim=256, softcap=50.0),
    Case("prompt", PROMPT, kv_heads=32, dim=96),
    Case("decode", DECODE, heads=16, kv_heads=2, dim=256),
    Case("prompt", PROMPT, heads=16, kv_heads=16, dim=192, value_dim=128),
]
GPU_CASES = [
    *HEADLINE,
    *(dataclasses.replace(case, kv_heads=4) for case in HEADLINE),
    Case("2048x8192", [(2048, 8192)], has_fp8_cache=True),
    Case("decode", DECODE, has_fp8_cache=True, has_fp8_queries=True),
    Case("decode+700x1900", [*decodes(23, 100, 9000), (700, 1900)], heads=28, kv_heads=4),
    Case("decode+3-chunks", [*decodes(150, 50, 2500), (5, 900), (130, 7000), (1000, 1000)]),
    Case("decode+24x5000", [*decodes(7, 1000, 30000), (24, 5000)], heads=64, dim=64),
]
_FEW_DECODES = decodes(16, 300, 4200)
CPU_CASES = [
    Case(name, sequences, dtype=dtype)
    for dtype in (torch.float32, BF16)
    for name, sequences in {
        "decode": _FEW_DECODES,
        "decode+128x2048": [*_FEW_DECODES, (128, 2048)],
        "decode+40x3000": [*_FEW_DECODES, (40, 3000)],
        "decode-of-4": decodes(8, 300, 4200, queries=4),
        "16-prompts": prompts(16, 20, 220),
    }.items()
]


def run(bench: Bench) -> None:
    for case in CPU_CASES if bench.device == "cpu" else GPU_CASES:
        compare(bench, case)
