"""Rotary embedding, the writes and reads of a cache, and merging attention over its chunks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from infini import ops
from infini.ops._records.cache.rotary import axes_of_pairs

PAGE_SIZE = 16
MAX_POSITION = 8192
LATENT, ROTATED = 512, 64


@dataclasses.dataclass
class Layer:
    bench: Bench
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    is_decoding: bool = False  # Each token has a page of its own; otherwise they fill in turn.

    def __post_init__(self) -> None:
        angles = 6 * torch.rand(MAX_POSITION, self.head_size // 2, device=self.bench.device)
        self.table = torch.cat([angles.cos(), angles.sin()], -1).to(self.dtype)
        self.scale = torch.ones(1, device=self.bench.device)

    def make_inputs(self) -> tuple[Tensor, ...]:
        """Positions, slots, query, key, value, and the two caches."""
        per_page = 1 if self.is_decoding else PAGE_SIZE
        device, pages = self.bench.device, -(-self.tokens // per_page)
        counts = [self.heads, self.kv_heads, self.kv_heads]
        # Not slices of one buffer, which `torch.compile` fails to change in place.
        qkv = [self.bench.randn(self.tokens, n, self.head_size, dtype=self.dtype) for n in counts]
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(per_page)
        shape = pages, PAGE_SIZE, self.kv_heads, self.head_size
        return (
            torch.arange(self.tokens, device=device) % MAX_POSITION,
            slots.flatten()[: self.tokens].to(device),
            *qkv,
            *(torch.zeros(shape, dtype=self.dtype, device=device) for _ in "kv"),
        )

    def torch_rotary(self, positions: Tensor, _: Tensor, *tensors: Tensor) -> None:
        cos, sin = self.table[positions].unsqueeze(1).chunk(2, -1)
        for heads in tensors[:2]:
            x, y = heads.chunk(2, -1)
            heads.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], -1))

    def our_rotary(self, positions: Tensor, _: Tensor, q: Tensor, k: Tensor, *__: Tensor) -> None:
        ops.rotary_embedding(positions, q, k, self.head_size, self.table, True)

    def torch_flash(self, _: Tensor, slots: Tensor, __: Tensor, *tensors: Tensor) -> None:
        for tokens, cache in zip(tensors[:2], tensors[2:], strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, tokens)

    def our_flash(self, _: Tensor, slots: Tensor, __: Tensor, *tensors: Tensor) -> None:
        k, v, k_cache, v_cache = tensors
        ops.reshape_and_cache_flash(k, v, slots, self.scale, self.scale, "auto", k_cache, v_cache)

    def paged_views(self, k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor]:
        outer, chunk = (len(k_cache), self.kv_heads, -1, PAGE_SIZE), 16 // self.dtype.itemsize
        return k_cache.view(*outer, chunk), v_cache.view(outer)

    def torch_paged(self, _: Tensor, slots: Tensor, __: Tensor, *tensors: Tensor) -> None:
        k_cache, v_cache = self.paged_views(*tensors[2:])
        pages, places = slots // PAGE_SIZE, slots % PAGE_SIZE
        k_cache[pages, :, :, places] = tensors[0].view(len(slots), *k_cache.shape[1:3], -1)
        v_cache[pages, :, :, places] = tensors[1]

    def our_paged(self, _: Tensor, slots: Tensor, __: Tensor, *tensors: Tensor) -> None:
        k_cache, v_cache = self.paged_views(*tensors[2:])
        ops.reshape_and_cache(
            tensors[0], tensors[1], k_cache, v_cache, slots, "auto", self.scale, self.scale
        )

    def our_pair(self, *inputs: Tensor) -> None:
        self.our_rotary(*inputs)
        self.our_flash(*inputs)

    def our_fused(self, positions: Tensor, slots: Tensor, *tensors: Tensor) -> None:
        q, k, v, k_cache, v_cache = tensors
        rotation = positions, q, k, v, self.head_size, self.table, True
        ops.rotary_embedding_and_cache(*rotation, slots, None, None, "auto", k_cache, v_cache)

    def compare(self, name: str, ours: Callable[..., object], peer: Callable[..., object]) -> None:
        def check(*inputs: Tensor) -> None:
            expected = [x.clone() for x in inputs]
            peer(*expected)
            ours(*inputs)
            # The peer rounds each product to the dtype before they cancel.
            tolerance = 8 * torch.finfo(self.dtype).eps
            torch.testing.assert_close(list(inputs), expected, rtol=tolerance, atol=tolerance)

        shape = f"{self.tokens}x({self.heads}+{self.kv_heads})x{self.head_size}"
        case = f"{shape} {dtype_name(self.dtype)}"
        if self.is_decoding:
            case += " decoding"
        contenders: dict[str, Callable[..., object]]
        if peer == self.our_pair:
            contenders = {OURS: ours, "unfused": peer}
        else:
            contenders = {OURS: ours, "eager": peer, **self.bench.compiled(peer)}
        cost = cost_of(name, "positions", "slot_mapping", "query", "key", "value", "key_cache")
        self.bench.compare(name, case, self.make_inputs, contenders, check, cost)

    def compare_all(self) -> None:
        self.compare("rotary_embedding", self.our_rotary, self.torch_rotary)
        self.compare("reshape_and_cache_flash", self.our_flash, self.torch_flash)
        self.compare("reshape_and_cache", self.our_paged, self.torch_paged)
        self.compare("rotary_embedding_and_cache", self.our_fused, self.our_pair)


@dataclasses.dataclass
class RotaryForm:
    """A rotary embedding with QK norms, with interleaved axes, or with both."""

    name: str
    heads: tuple[int, int]
    head_size: int
    width: int
    weight_bias: float | None  # None for no norms.
    sections: tuple[int, ...] = ()


ROTARY_FORMS = [
    RotaryForm("norms", (32, 8), 128, 128, 0),  # Qwen3
    RotaryForm("axes", (28, 4), 128, 128, None, (24, 20, 20)),
    RotaryForm("norms, axes", (32, 4), 128, 128, 0, (24, 20, 20)),  # Qwen3-VL
    RotaryForm("norms, R=64", (16, 2), 256, 64, 1),  # Qwen3.5, on text
    RotaryForm("norms, axes, R=64", (16, 2), 256, 64, 1, (11, 11, 10)),
]


def compare_rotary_form(bench: Bench, form: RotaryForm, tokens: int, dtype: torch.dtype) -> None:
    device, size, width = bench.device, form.head_size, form.width
    angles = 6 * torch.rand(MAX_POSITION, width // 2, device=device)
    table = torch.cat([angles.cos(), angles.sin()], -1).to(dtype)
    weight = bench.randn(size, dtype=dtype) / 4
    axes = torch.tensor(2 * axes_of_pairs(form.sections, interleaved=True), device=device)
    columns = torch.arange(width, device=device)
    options: dict[str, Any] = {"mrope_section": form.sections, "mrope_interleaved": True}
    if form.weight_bias is not None:
        options |= {"q_weight": weight, "k_weight": weight, "weight_bias": form.weight_bias}

    def make_inputs() -> tuple[Tensor, ...]:
        shape = (3, tokens) if form.sections else (tokens,)
        heads = (bench.randn(tokens, count, size, dtype=dtype) for count in form.heads)
        return torch.randint(MAX_POSITION, shape, device=device), *heads

    def ours(positions: Tensor, q: Tensor, k: Tensor) -> None:
        ops.rotary_embedding(positions, q, k, size, table, True, **options)

    # It returns new tensors: in place, `torch.compile` would need a second pass to copy them back.
    def formula(positions: Tensor, *tensors: Tensor) -> list[Tensor]:
        rows = table[positions.T[:, axes], columns] if form.sections else table[positions]
        cos, sin = rows.unsqueeze(1).chunk(2, -1)
        results = []
        for heads in tensors:
            if form.weight_bias is not None:
                factor = (weight + form.weight_bias).to(heads.dtype)
                heads = torch.nn.functional.rms_norm(heads, (size,), factor, 1e-6)
            x, y = heads[..., :width].chunk(2, -1)
            results.append(
                torch.cat([x * cos - y * sin, y * cos + x * sin, heads[..., width:]], -1)
            )
        return results

    def check(positions: Tensor, *tensors: Tensor) -> None:
        expected = [x.to(dtype) for x in formula(positions, *(x.float() for x in tensors))]
        ours(positions, *tensors)
        tolerance = 8 * torch.finfo(dtype).eps  # Both terms are rounded before they cancel.
        torch.testing.assert_close(list(tensors), expected, rtol=tolerance, atol=tolerance)

    shape = f"{tokens}x({form.heads[0]}+{form.heads[1]})x{size}"
    case = f"{shape} {form.name} {dtype_name(dtype)}"
    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ours, "eager": formula, **bench.compiled(formula)}
    cost = cost_of("rotary_embedding", "positions", "query", "key")
    bench.compare("rotary_embedding", case, make_inputs, contenders, check, cost)


def compare_latent(bench: Bench, tokens: int, kv_cache_dtype: str) -> None:
    """Writes bf16 tokens to shuffled pages, and reads them back."""
    pages, is_fp8 = -(-tokens // PAGE_SIZE), kv_cache_dtype == "fp8"
    stored = torch.float8_e4m3fn if is_fp8 else torch.bfloat16
    scale = torch.full((1,), 0.5, device=bench.device)

    def make_inputs() -> tuple[Tensor, ...]:
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
        cache = bench.randn(pages, PAGE_SIZE, LATENT + ROTATED).to(stored)
        parts = (bench.randn(tokens, width) for width in (LATENT, ROTATED, LATENT + ROTATED))
        return slots.flatten()[:tokens].to(bench.device), cache, *parts

    def torch_write(slots: Tensor, cache: Tensor, kv_c: Tensor, k_pe: Tensor, _: Tensor) -> None:
        rows = torch.cat([kv_c, k_pe], 1)
        if is_fp8:
            rows = (rows.float() / scale).clamp(-448, 448).to(stored).view(torch.uint8)
        cache.view(rows.dtype).flatten(0, 1).index_copy_(0, slots, rows)

    def our_write(slots: Tensor, cache: Tensor, kv_c: Tensor, k_pe: Tensor, _: Tensor) -> None:
        ops.concat_and_cache_mla(kv_c, k_pe, slots, scale, kv_cache_dtype, cache)

    def torch_read(slots: Tensor, cache: Tensor, _: Tensor, __: Tensor, out: Tensor) -> None:
        if is_fp8:
            out.copy_(cache.view(torch.uint8).flatten(0, 1)[slots].view(stored).float() * scale)
        else:
            torch.index_select(cache.flatten(0, 1), 0, slots, out=out)

    def our_read(slots: Tensor, cache: Tensor, _: Tensor, __: Tensor, out: Tensor) -> None:
        ops.gather_mla_cache(cache, slots, scale, kv_cache_dtype, out)

    def compare(name: str, ours: Callable[..., None], peer: Callable[..., None]) -> None:
        def check(*inputs: Tensor) -> None:
            expected = [x.clone() for x in inputs]
            peer(*expected)
            ours(*inputs)
            assert all(
                torch.equal(x.float(), y.float()) for x, y in zip(inputs, expected, strict=True)
            )

        case = f"{tokens}x({LATENT}+{ROTATED}) {'fp8' if is_fp8 else 'bfloat16'}"
        cost = cost_of(name, "", "kv_cache", "kv_c", "k_pe", "out")
        bench.compare(name, case, make_inputs, {OURS: ours, "eager": peer}, check, cost)

    compare("concat_and_cache_mla", our_write, torch_write)
    compare("gather_mla_cache", our_read, torch_read)


def compare_merge(bench: Bench, tokens: int, heads: int, dim: int) -> None:
    def make_inputs() -> tuple[Tensor, ...]:
        shapes = [((tokens, heads, dim), torch.bfloat16), ((heads, tokens), torch.float32)]
        return tuple(bench.randn(*shape, dtype=dtype) for shape, dtype in 3 * shapes)

    def formula(*tensors: Tensor) -> None:
        prefix, prefix_lse, suffix, suffix_lse, out, out_lse = tensors
        out_lse.copy_(prefix_lse.logaddexp(suffix_lse))
        weight = (suffix_lse - out_lse).exp().T[..., None]
        out.copy_(prefix.float().lerp(suffix.float(), weight))

    def check(*inputs: Tensor) -> None:
        expected = [x.clone() for x in inputs]
        formula(*expected)
        ops.merge_attn_states(*inputs)
        torch.testing.assert_close(list(inputs), expected)

    names = "prefix_output", "prefix_lse", "suffix_output", "suffix_lse", "out", "out_lse"
    contenders: dict[str, Callable[..., object]]
    contenders = {OURS: ops.merge_attn_states, "eager": formula, **bench.compiled(formula)}
    case, cost = f"{tokens}x{heads}x{dim} bfloat16", cost_of("merge_attn_states", *names)
    bench.compare("merge_attn_states", case, make_inputs, contenders, check, cost)


def run(bench: Bench) -> None:
    for tokens in (1, 8192) if bench.device == "cpu" else (64, 8192, 65536):
        for kv_cache_dtype in ("auto", "fp8"):
            compare_latent(bench, tokens, kv_cache_dtype)
    for tokens in (1, 1024) if bench.device == "cpu" else (64, 8192):
        compare_merge(bench, tokens, 32, 128)
    if bench.device == "cpu":
        for dtype in (torch.float32, torch.bfloat16):
            for tokens in (1, 2048):
                Layer(bench, tokens, 32, 8, 128, dtype).compare_all()
                for form in ROTARY_FORMS:
                    compare_rotary_form(bench, form, tokens, dtype)
        return
    for tokens in (1, 64, 8192):
        Layer(bench, tokens, 32, 8, 128, torch.bfloat16).compare_all()
        for form in ROTARY_FORMS:
            compare_rotary_form(bench, form, tokens, torch.bfloat16)
    Layer(bench, 64, 32, 8, 128, torch.bfloat16, is_decoding=True).compare_all()
    Layer(bench, 8192, 28, 4, 96, torch.bfloat16).compare_all()
