"""Latent decode from shuffled pages, beside FlashMLA and FlashAttention-3, or PyTorch on a CPU."""

import dataclasses
import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import flash_attention_3
from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from benchmarks.suites.attention._batches import lengths, shuffled_table
from infini import ops

LATENT, ROTATED = 512, 64
SCALE = 192**-0.5
FLASH_MLA_PAGE = 64


@dataclasses.dataclass
class Case:
    lengths: list[int]
    heads: int
    queries: int = 1
    page: int = 64
    dtype: torch.dtype = torch.bfloat16
    cache: str = "auto"

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        keys = str(longest) if shortest == longest else f"{shortest}..{longest}"
        text = f"{len(self.lengths)}x{keys} h{self.heads} page{self.page}"
        text += f" q{self.queries}" if self.queries > 1 else ""
        dtype = dtype_name(self.dtype)
        return f"{text} {dtype if self.cache == 'auto' else self.cache}"


def gpu_peers(
    case: Case, q: Tensor, cache: Tensor, table: Tensor, seqlens: Tensor
) -> dict[str, Callable[..., object]]:
    def fa3(call: Callable[..., object]) -> Callable[..., object]:
        def split_call(q: Tensor, cache: Tensor, _: Tensor) -> object:
            q, cache = q.flatten(0, 1), cache[:, :, None]
            operands = q[..., LATENT:], cache[..., LATENT:], cache[..., :LATENT]
            return call(*operands, q_v=q[..., :LATENT])

        return split_call

    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * case.queries
    samples = q.flatten(0, 1)[..., LATENT:], cache[:, :, None, :LATENT]
    calls = flash_attention_3.paged(
        *samples, starts, seqlens, block_table=table, softmax_scale=SCALE
    )
    peers = {name: fa3(call) for name, call in calls.items()}
    if case.page == FLASH_MLA_PAGE:
        mla = importlib.import_module("vllm.v1.attention.ops.flashmla")
        plan = mla.get_mla_metadata()[0]  # Its first call fills this in.
        peers["flashmla"] = lambda q, cache, _: mla.flash_mla_with_kvcache(
            q, cache[:, :, None], table, seqlens, LATENT, plan, softmax_scale=SCALE, causal=True
        )
    return peers


def sdpa(case: Case) -> Callable[..., None]:
    """Reads the memory as a contiguous cache, and takes the heads as queries, its fastest way."""

    def call(q: Tensor, cache: Tensor, _: Tensor) -> None:
        for query, keys in zip(q, cache.view(len(q), 1, 1, case.lengths[0], -1), strict=True):
            # Its fused kernel needs values as wide as the keys.
            scaled_dot_product_attention(query[None], keys, keys, scale=SCALE)

    return call


def compare(bench: Bench, case: Case) -> None:
    if not bench.wants("latent_attention", str(case)):
        return
    seqlens = torch.tensor(case.lengths, dtype=torch.int32, device=bench.device)
    table = shuffled_table(seqlens, case.page)
    num_pages = sum(-(-length // case.page) for length in case.lengths)
    scale = torch.ones(1, device=bench.device) if case.cache == "fp8" else None

    def make_inputs() -> tuple[Tensor, ...]:
        rows = len(seqlens), case.queries, case.heads
        q = bench.randn(*rows, LATENT + ROTATED, dtype=case.dtype)
        cache = bench.randn(num_pages, case.page, LATENT + ROTATED, dtype=case.dtype)
        cache = cache.to(torch.float8_e4m3fn) if case.cache == "fp8" else cache
        return q, cache, q.new_empty(*rows, LATENT)

    def ours(q: Tensor, cache: Tensor, out: Tensor) -> None:
        options = LATENT, SCALE, True, case.cache
        ops.flash_mla_with_kvcache(q, cache, table, seqlens, None, scale, *options, out, None)

    def check(q: Tensor, cache: Tensor, out: Tensor) -> None:
        ours(q, cache, out)
        for index in (0, len(q) - 1):
            keys = cache[table[index].long()].flatten(0, 1)[: case.lengths[index]].float()
            expected = (q[index, -1].float() @ keys.T * SCALE).softmax(-1) @ keys[:, :LATENT]
            assert (out[index, -1] - expected).norm() < 0.01 * expected.norm()

    contenders: dict[str, Callable[..., object]] = {OURS: ours}
    if bench.device == "cpu":
        contenders["sdpa"] = sdpa(case)
    elif case.cache == "auto" and bench.has_vllm:
        q, cache, _ = make_inputs()
        contenders |= gpu_peers(case, q, cache, table, seqlens)
    options = {"cache_seqlens": seqlens, "head_dim_v": LATENT, "causal": True}
    cost = cost_of("flash_mla_with_kvcache", "q", "kv_cache", "out", **options)
    bench.compare(
        "latent_attention", str(case), make_inputs, contenders, check, cost, ceiling="read"
    )


GPU_CASES = [
    *(Case([4096] * batch, heads) for heads in (16, 128) for batch in (1, 32, 128)),
    Case(lengths(48, 100, 9000), 20),
    Case(lengths(48, 100, 9000), 64, queries=2),
    Case(lengths(48, 100, 9000), 32, page=16),
    Case([4096] * 32, 16, cache="fp8"),
]
CPU_CASES = [
    Case([4096] * batch, heads, dtype=dtype)
    for dtype in (torch.float32, torch.bfloat16)
    for heads, batch in ((16, 1), (16, 8), (128, 2))
]


def run(bench: Bench) -> None:
    for case in CPU_CASES if bench.device == "cpu" else GPU_CASES:
        compare(bench, case)
