"""Decode from shuffled 16-token pages, beside PyTorch's kernels on a contiguous cache."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from benchmarks.suites.attention._batches import shuffled_table
from infini import ops

PAGE = 16


@dataclasses.dataclass
class Case:
    lengths: list[int]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    queries: int = 1
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None

    def __str__(self) -> str:
        first, last = self.lengths[0], self.lengths[-1]
        count = len(self.lengths)
        text = f"{count}x{first}" if first == last else f"{first}+{count - 1}x{last}"
        text += f" h{self.heads}/{self.kv_heads} d{self.dim}"
        text += f" q{self.queries}" if self.queries > 1 else ""
        return f"{text} {dtype_name(self.cache_dtype or self.dtype)}"


def ours(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, out: Tensor) -> None:
    ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, out=out)


def peer(backend: SDPBackend, case: Case) -> Callable[..., Tensor]:
    """Reads the same memory as a contiguous cache, which is all that its time depends on."""
    shape = len(case.lengths), case.kv_heads, case.lengths[0], case.dim

    def call(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            operands = q.transpose(1, 2), k.view(shape), v.view(shape)
            return scaled_dot_product_attention(*operands, enable_gqa=True)

    return call


def check(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, out: Tensor) -> None:
    ours(q, k, v, table, lengths, out)
    for index in (0, len(q) - 1):
        pages = table[index, : int(lengths[index]) // PAGE].long()
        query, key, value = (
            x.float().flatten(0, -3).transpose(0, 1) for x in (q[index], k[pages], v[pages])
        )
        with sdpa_kernel(SDPBackend.MATH):
            by_head = scaled_dot_product_attention(query, key, value, enable_gqa=True)
        expected = by_head.transpose(0, 1)
        assert (out[index] - expected).norm() < 0.01 * expected.norm()


def compare(bench: Bench, case: Case) -> None:
    lengths = torch.tensor(case.lengths, dtype=torch.int32, device=bench.device)
    num_pages = sum(case.lengths) // PAGE
    cache_dtype = case.cache_dtype or case.dtype

    def make_inputs() -> tuple[Tensor, ...]:
        q = bench.randn(len(lengths), case.queries, case.heads, case.dim, dtype=case.dtype)
        shape = num_pages, PAGE, case.kv_heads, case.dim
        k, v = (bench.randn(*shape, dtype=case.dtype).to(cache_dtype) for _ in "kv")
        return q, k, v, shuffled_table(lengths, PAGE), lengths.clone(), torch.empty_like(q)

    contenders: dict[str, Callable[..., object]] = {OURS: ours}
    if len(set(case.lengths)) == 1 and case.cache_dtype is None:
        contenders["flash"] = peer(SDPBackend.FLASH_ATTENTION, case)
        if bench.device == "cuda":
            contenders["cudnn"] = peer(SDPBackend.CUDNN_ATTENTION, case)
    names = "q", "k_cache", "v_cache", "block_table", "cache_seqlens", "out"
    cost = cost_of("flash_attn_with_kvcache", *names)
    bench.compare(
        "decode_attention", str(case), make_inputs, contenders, check, cost, ceiling="read"
    )


GPU_CASES = [
    Case([512]),
    Case([4096]),
    Case([32768]),
    Case([4096] * 16),
    Case([2048] * 128),
    Case([256] * 256),
    Case([128] * 512),
    Case([512] * 128, kv_heads=4),
    Case([256] * 256, kv_heads=4),
    Case([208] * 300, heads=16, kv_heads=2),
    # The same number of keys, spread evenly and not.
    Case([1024] * 64),
    Case([49408] + [256] * 63),
    Case([4096] * 16, queries=4),
    Case([4096] * 16, cache_dtype=torch.float8_e4m3fn),
    Case([3008] * 5, heads=28, kv_heads=4),
    Case([3008] * 24, heads=9, kv_heads=3, dim=64),
    Case([3008] * 12, heads=16, kv_heads=8, dim=256),
]
CPU_CASES = [
    Case(lengths, dtype=dtype)
    for dtype in (torch.float32, torch.bfloat16)
    for lengths in ([512], [4096], [1024] * 8)
]


def run(bench: Bench) -> None:
    for case in CPU_CASES if bench.device == "cpu" else GPU_CASES:
        compare(bench, case)
