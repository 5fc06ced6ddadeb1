"""Dense prefill beside PyTorch's kernels and FlashAttention-3; other layouts beside our dense."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import flash_attention_3
from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops
from infini.ops import _core

PAGE = 16


@dataclasses.dataclass
class Case:
    length: int
    dim: int = 128
    causal: bool = True
    heads: int = 32
    kv_heads: int = 8
    tokens: int = 16384
    dtype: torch.dtype = torch.bfloat16
    layout: str = "dense"  # Or "ragged", "paged", or "masked" for causality given as a mask.
    level: str | None = None  # "sm80" forces the `mma.sync` kernel.

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.length} h{self.heads}/{self.kv_heads} d{self.dim}"
        dtype = dtype_name(self.dtype)
        words = [shape, "causal" if self.causal else "full", dtype, self.layout, self.level]
        return " ".join(filter(None, words))

    @property
    def batch(self) -> int:
        return self.tokens // self.length

    def offsets(self, device: torch.device | str) -> Tensor:
        return torch.arange(0, self.tokens + 1, self.length, dtype=torch.int32, device=device)

    def by_head(self, x: Tensor) -> Tensor:
        """`[token, head, dim]` as `[batch, head, token, dim]`."""
        return x.view(self.batch, self.length, -1, self.dim).transpose(1, 2)


def ours(case: Case, table: Tensor, mask: Tensor | None) -> Callable[..., None]:
    offsets = case.offsets(table.device)
    lengths = offsets, offsets, case.length, case.length

    def dense(*tensors: Tensor) -> None:
        q, k, v, out = map(case.by_head, tensors)
        causal = case.causal and mask is None
        ops.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, None, True, out)

    def ragged(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        ops.flash_attn_varlen_func(q, k, v, *lengths, causal=case.causal, out=out)

    def paged(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        k, v = (x.unflatten(0, (-1, PAGE)) for x in (k, v))
        ops.flash_attn_varlen_func(
            q, k, v, *lengths, causal=case.causal, block_table=table, out=out
        )

    return {"ragged": ragged, "paged": paged}.get(case.layout, dense)


def peer(backend: SDPBackend, case: Case, mask: Tensor | None) -> Callable[..., Tensor]:
    def call(*tensors: Tensor) -> Tensor:
        q, k, v = map(case.by_head, tensors[:3])
        causal, grouped = case.causal and mask is None, case.kv_heads < case.heads
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)

    return call


def packed_peer(case: Case, device: str) -> Callable[..., object]:
    offsets = case.offsets(device)
    lengths = {"max_seqlen_q": case.length, "max_seqlen_k": case.length}
    call = flash_attention_3.packed(
        cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=case.causal, **lengths
    )
    return lambda q, k, v, out: call(q, k, v, out=out)


def check_last_head(case: Case, table: Tensor, *tensors: Tensor) -> None:
    q, k, v, out = tensors
    if case.layout == "paged":
        k, v = (x.unflatten(0, (-1, PAGE))[table.flatten().long()] for x in (k, v))
    q, k, v, out = (case.by_head(x)[-1, -1].float() for x in (q, k, v, out))
    with sdpa_kernel(SDPBackend.MATH):
        expected = scaled_dot_product_attention(q, k, v, is_causal=case.causal)
    assert (out - expected).norm() < 0.01 * expected.norm()


def compare(bench: Bench, case: Case) -> None:
    if not bench.wants("prefill_attention", str(case)):
        return
    pages = torch.randperm(case.tokens // PAGE, dtype=torch.int32, device=bench.device)
    table = pages.view(case.batch, -1)
    mask = None
    if case.layout == "masked":
        mask = torch.ones(case.length, case.length, dtype=torch.bool, device=bench.device).tril()

    def make_inputs() -> tuple[Tensor, ...]:
        counts = case.heads, case.kv_heads, case.kv_heads
        q, k, v = (bench.randn(case.tokens, heads, case.dim, dtype=case.dtype) for heads in counts)
        return q, k, v, torch.empty_like(q)

    def check(*tensors: Tensor) -> None:
        contenders[OURS](*tensors)
        check_last_head(case, table, *tensors)

    contenders: dict[str, Callable[..., object]] = {OURS: ours(case, table, mask)}
    on_hopper_path = bench.device == "cuda" and case.level is None
    if case.layout in ("ragged", "paged"):
        contenders["own dense"] = ours(dataclasses.replace(case, layout="dense"), table, mask)
    elif bench.device == "cuda" and case.dtype == torch.float32:
        contenders["torch"] = peer(SDPBackend.EFFICIENT_ATTENTION, case, mask)
    else:
        if on_hopper_path:
            contenders["cudnn"] = peer(SDPBackend.CUDNN_ATTENTION, case, mask)
        if on_hopper_path and mask is None and bench.has_vllm:
            contenders["fa3"] = packed_peer(case, bench.device)
        if mask is None and not (on_hopper_path and bench.quick):
            contenders["flash"] = peer(SDPBackend.FLASH_ATTENTION, case, mask)
    ends = case.offsets("cpu")
    options = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "causal": case.causal}
    cost = cost_of("flash_attn_varlen_func", "q", "k", "v", "out", **options)
    _core.force_level(bench.device, case.level)
    try:
        heats = bench.device == "cuda" and case in HEADLINE and not bench.quick
        bench.compare(
            "prefill_attention", str(case), make_inputs, contenders, check, cost, heats=heats
        )
    finally:
        _core.force_level(bench.device, None)


HEADLINE = [
    case
    for causal in (True, False)
    for case in (
        Case(1024, 128, causal),
        Case(4096, 128, causal),
        Case(16384, 128, causal),
        Case(4096, 64, causal),
        Case(4096, 256, causal, heads=16, kv_heads=4),
    )
]
GPU_CASES = [
    *HEADLINE,
    *(
        dataclasses.replace(case, layout=layout)
        for layout in ("ragged", "paged")
        for case in HEADLINE
        if case.causal and case.length <= 4096
    ),
    *(dataclasses.replace(case, level="sm80") for case in HEADLINE if case.length <= 4096),
    Case(512, tokens=512),
    Case(2048, tokens=2048),
    Case(4096, kv_heads=32),
    Case(3008, heads=28, kv_heads=4, tokens=3 * 3008, dtype=torch.float16),
    Case(3008, 96, kv_heads=32, tokens=3 * 3008),
    Case(2048, tokens=4096, layout="masked"),
    Case(512, 64, False, 12, 12, tokens=4096, dtype=torch.float32),
    Case(512, 64, True, 12, 12, tokens=4096, dtype=torch.float32, layout="masked"),
    Case(1504, 64, False, 20, 20, tokens=1504, dtype=torch.float32),
    Case(128, 32, False, 12, 12, tokens=8192, dtype=torch.float32),
    Case(2048, kv_heads=32, tokens=2048, dtype=torch.float32),
    Case(1024, 256, heads=8, tokens=2048, dtype=torch.float32),
]
CPU_CASES = [Case(1024, tokens=1024, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]


def run(bench: Bench) -> None:
    for case in CPU_CASES if bench.device == "cpu" else GPU_CASES:
        compare(bench, case)
