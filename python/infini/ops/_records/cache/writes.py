from collections.abc import Callable

import torch

from infini.ops._records import (
    TOKENS,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    assert_same_bits,
    extremes,
    poisoned,
    size_bytes,
)
from infini.ops._records.cache import rotary
from infini.ops._records.sample import HEAD_DIM, KV_HEADS, PAGE_SIZE, PAGES

FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_FP8_NOTE = "the caches may be fp8"


def _stored(tokens: torch.Tensor, scale: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    if kv_cache_dtype == "auto":
        return tokens
    dtype = getattr(torch, FP8_DTYPES[kv_cache_dtype])
    largest = torch.finfo(dtype).max
    return (tokens.float() / scale[:, None]).clamp(-largest, largest).to(dtype)


def decoded(cache: torch.Tensor, scale: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    """What a cache with one scale stands for, in float64."""
    if kv_cache_dtype == "auto":
        return cache.double()
    return cache.view(getattr(torch, FP8_DTYPES[kv_cache_dtype])).double() * scale


def _assert_written(
    after: torch.Tensor, before: torch.Tensor, tokens: torch.Tensor, slots: torch.Tensor
) -> None:
    """The caches are `[N, P, G, D]`."""
    expected, page_size = before.clone(), before.shape[1]
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            expected[slot // page_size, slot % page_size] = tokens[token].view(before.dtype)
    assert_same_bits(after, expected)


def _verify_write(
    a: Values,
    r: Values,
    key: torch.Tensor,
    by_token: Callable[[torch.Tensor], torch.Tensor] = lambda cache: cache,
) -> None:
    """`by_token` turns either cache into `[N, P, G, D]`."""
    for tokens, scale, before, after in (
        (key, a.k_scale, a.key_cache, r.key_cache),
        (a.value, a.v_scale, a.value_cache, r.value_cache),
    ):
        stored = _stored(tokens, scale, a.kv_cache_dtype)
        _assert_written(by_token(after), by_token(before), stored, a.slot_mapping)


def _sample_write(make: Make) -> Arguments:
    """For `reshape_and_cache_flash`."""
    cache = PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM
    return {
        **{name: make.values(TOKENS, KV_HEADS, HEAD_DIM) for name in ("key", "value")},
        **{name: make.values(*cache) for name in ("key_cache", "value_cache")},
        **{name: torch.ones(1) for name in ("k_scale", "v_scale")},
        "slot_mapping": make.ints(3, 17, -1, 40, 95),
        "kv_cache_dtype": "auto",
    }


def _random_write(
    draw: Draw, head_size: int, *, quantizes: bool = True, scales_each_head: bool = False
) -> Arguments:
    """For `reshape_and_cache_flash`."""
    dtype, heads, page_size = draw.float_dtype(), draw.size(4, 1), draw.size(17, 1)
    tokens = draw.size(min(PAGES * page_size, 33))
    key, value = 30 * draw.values((2, tokens, heads, head_size), dtype)
    slots = torch.randperm(PAGES * page_size)[:tokens].to(draw.index_dtype())
    slots[1:2] = -1
    k_scale, v_scale = 0.1 + torch.rand(2, heads if scales_each_head else 1)
    format_ = draw.one_of("auto", "fp8", "fp8_e5m2") if quantizes else "auto"
    caches = torch.randint(100, (2, PAGES, page_size, heads, head_size), dtype=torch.uint8)
    if format_ == "auto":
        caches = caches.to(dtype)
    else:
        caches = caches.view(draw.dtype(["uint8", FP8_DTYPES[format_]]))
    return {
        "key": key,
        "value": value,
        "key_cache": caches[0],
        "value_cache": caches[1],
        "slot_mapping": slots,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "kv_cache_dtype": format_,
    }


def _write_bytes(key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor) -> int:
    return (key.numel() + value.numel()) * (key.element_size() + cache.element_size())


class ReshapeAndCacheFlash(Record):
    dtype_note = _FP8_NOTE

    def sample(self, make: Make) -> Arguments:
        return _sample_write(make)

    def random(self, draw: Draw) -> Arguments:
        return _random_write(draw, draw.size(129, 1), scales_each_head=draw.flag())

    def verify(self, a: Values, r: Values) -> None:
        _verify_write(a, r, a.key)

    def cost(self, a: Values) -> Cost:
        return Cost(_write_bytes(a.key, a.value, a.key_cache))


def _in_chunks(write: Arguments, chunk: int) -> Arguments:
    keys = write["key_cache"].unflatten(3, (-1, chunk)).permute(0, 2, 3, 1, 4)
    values = write["value_cache"].permute(0, 2, 3, 1)
    return write | {"key_cache": keys.contiguous(), "value_cache": values.contiguous()}


class ReshapeAndCache(ReshapeAndCacheFlash):
    def sample(self, make: Make) -> Arguments:
        return _in_chunks(_sample_write(make), 8)

    def random(self, draw: Draw) -> Arguments:
        chunk = draw.one_of(8, 16, 4, 3, 1)
        return _in_chunks(_random_write(draw, chunk * draw.size(9, 1)), chunk)

    def verify(self, a: Values, r: Values) -> None:
        _verify_write(a, r, a.key, lambda cache: cache.movedim(3, 1).flatten(3))


def _latent_write(write: Arguments, latent: int, *, has_k_pe: bool = True) -> Arguments:
    """The first head of the keys, as `latent` values and the rest."""
    tokens = write["key"][:, 0]
    return {
        "kv_c": tokens[:, :latent] if has_k_pe else tokens,
        "k_pe": tokens[:, latent:] if has_k_pe else None,
        "slot_mapping": write["slot_mapping"],
        "scale": write["k_scale"],
        "kv_cache_dtype": write["kv_cache_dtype"],
        "kv_cache": write["key_cache"][:, :, 0].contiguous(),
    }


class ConcatAndCacheMla(Record):
    dtype_note = "the cache may be fp8"

    def sample(self, make: Make) -> Arguments:
        return _latent_write(_sample_write(make), HEAD_DIM - 16)

    def random(self, draw: Draw) -> Arguments:
        latent, rotated = draw.size(520), draw.size(64)
        return _latent_write(_random_write(draw, latent + rotated), latent, has_k_pe=draw.flag())

    def verify(self, a: Values, r: Values) -> None:
        tokens = a.kv_c if a.k_pe is None else torch.cat([a.kv_c, a.k_pe], 1)
        stored = _stored(tokens[:, None], a.scale, a.kv_cache_dtype)
        _assert_written(r.kv_cache[:, :, None], a.kv_cache[:, :, None], stored, a.slot_mapping)

    def cost(self, a: Values) -> Cost:
        written = len(a.kv_c) * a.kv_cache.shape[-1] * a.kv_cache.element_size()
        return Cost(size_bytes(a.kv_c, a.k_pe) + written)


class GatherMlaCache(Record):
    dtype_note = "the cache may be fp8"

    def sample(self, make: Make) -> Arguments:
        return self._arguments(_sample_write(make))

    def random(self, draw: Draw) -> Arguments:
        return self._arguments(_random_write(draw, draw.size(520)))

    def _arguments(self, write: Arguments) -> Arguments:
        latent = _latent_write(write, 0, has_k_pe=False)
        out = poisoned(latent["kv_c"].shape, latent["kv_c"].dtype)
        shared = {name: latent[name] for name in ("kv_cache", "scale", "kv_cache_dtype")}
        return shared | {"slots": latent["slot_mapping"], "out": out}

    def verify(self, a: Values, r: Values) -> None:
        tokens = decoded(a.kv_cache, a.scale, a.kv_cache_dtype).flatten(0, 1)[a.slots.long()]
        assert_close(r.out, tokens.masked_fill(a.slots[:, None] < 0, 0))

    def cost(self, a: Values) -> Cost:
        return Cost(a.out.numel() * (a.out.element_size() + a.kv_cache.element_size()))

    def functional_keywords(self, a: Values) -> Arguments:
        return {"out_dtype": a.out.dtype}


class RotaryEmbeddingAndCache(Record):
    dtype_note = _FP8_NOTE

    def sample(self, make: Make) -> Arguments:
        unscaled = {"k_scale": None, "v_scale": None, "is_neox": False}
        return _sample_write(make) | rotary.sample_rotation(make) | unscaled

    def random(self, draw: Draw) -> Arguments:
        head_size = 2 * draw.size(64, 1)
        write = _random_write(draw, head_size, quantizes=False)
        key = write["key"] / 30
        call = write | {
            "positions": draw.indices([len(key)], rotary.MAX_POSITION),
            "query": draw.values((len(key), draw.size(5), head_size), key.dtype),
            "key": key,
            "head_size": head_size,
            "cos_sin_cache": rotary.angle_table(draw.one_of(head_size, 2), key.dtype),
            "is_neox": draw.flag(),
        }
        return rotary.random_variation(draw, call)

    def verify(self, a: Values, r: Values) -> None:
        rotary.verify_rotation(a, r)
        _verify_write(a, r, r.key)

    def cost(self, a: Values) -> Cost:
        rotated = 2 * size_bytes(a.query) + size_bytes(a.key)
        return Cost(rotated + _write_bytes(a.key, a.value, a.key_cache))


def _by_head(write: Arguments) -> Arguments:
    caches = {
        f"{name[0]}_cache": write[f"{name}_cache"].transpose(1, 2) for name in ("key", "value")
    }
    return {"k": write["key"], "v": write["value"], "slot_mapping": write["slot_mapping"]} | caches


class PagedCachingInfinilm(Record):
    def sample(self, make: Make) -> Arguments:
        return _by_head(_sample_write(make))

    def random(self, draw: Draw) -> Arguments:
        return _by_head(_random_write(draw, draw.size(129, 1), quantizes=False))

    def verify(self, a: Values, r: Values) -> None:
        for tokens, before, after in ((a.k, a.k_cache, r.k_cache), (a.v, a.v_cache, r.v_cache)):
            _assert_written(after.transpose(1, 2), before.transpose(1, 2), tokens, a.slot_mapping)

    def cost(self, a: Values) -> Cost:
        return Cost(_write_bytes(a.k, a.v, a.k_cache))


class KvCachingInfinilm(PagedCachingInfinilm):
    def sample(self, make: Make) -> Arguments:
        k, v = make.values(2, 2, KV_HEADS, 3, HEAD_DIM)
        k_cache, v_cache = make.values(2, 2, KV_HEADS, PAGE_SIZE, HEAD_DIM)
        tensors = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
        return tensors | {"past_kv_lengths": make.ints(13, 4)}

    def random(self, draw: Draw) -> Arguments:
        dtype, batch, heads, dim = draw.float_dtype(), draw.size(4), draw.size(4), draw.size(129)
        new, spare = draw.size(5), draw.size(9)
        k, v = draw.values((2, batch, heads, new, dim), dtype, extremes(dtype))
        k_cache, v_cache = draw.values((2, batch, heads, new + spare, dim), dtype)
        tensors = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
        return tensors | {"past_kv_lengths": draw.indices([batch], spare + 1)}

    def verify(self, a: Values, r: Values) -> None:
        for tokens, before, after in ((a.k, a.k_cache, r.k_cache), (a.v, a.v_cache, r.v_cache)):
            expected = before.clone()
            for entry, length in enumerate(a.past_kv_lengths.tolist()):
                expected[entry, :, length : length + tokens.shape[2]] = tokens[entry]
            assert_same_bits(after, expected)
