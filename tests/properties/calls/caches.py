"""Rotary embeddings and cache writes."""

import torch

from tests.ops.cache import test_rotary_embedding as rotary
from tests.ops.cache.test_kv_cache import PAGES, Write, paged_layout
from tests.properties.draw import extremes, poisoned
from tests.support import assert_same_bits


def rotary_embedding(draw):
    dtype, tokens, head_size = draw.float_dtype(), draw.shape(1, 2, 17), draw.size(129, 2)
    width = draw.one_of(head_size, draw.size(head_size, 2)) // 2 * 2
    table = rotary.angle_table(width, draw.float_dtype())
    positions = draw.indices(tokens, rotary.MAX_POSITION)
    options = draw.flag(), draw.one_of(0, head_size - width), draw.flag()
    names, flat = ("query", "key")[: draw.integer(1, 2)], draw.flag()
    heads = {name: draw.values((*tokens, draw.size(5), head_size), dtype) for name in names}
    arguments = {name: x.flatten(-2) if flat else x for name, x in heads.items()}
    arguments |= {"positions": positions, "head_size": head_size, "cos_sin_cache": table}
    arguments |= dict(zip(("is_neox", "rope_dim_offset", "inverse"), options, strict=True))

    def check(r):
        for name, x in heads.items():
            rotary.assert_rotated(getattr(r, name), rotary.reference(x, positions, table, *options))

    return arguments, check


def rotary_embedding_infinilm(draw):
    dtype, tokens, head_size = draw.float_dtype(), draw.shape(1, 2, 17), 2 * draw.size(65, 1)
    x, table = (
        draw.values((*tokens, draw.size(5), head_size), dtype),
        rotary.angle_table(head_size, dtype),
    )
    positions, flag = (
        draw.indices(draw.one_of(tokens, tokens[-1:]), rotary.MAX_POSITION),
        draw.flag(),
    )
    cos, sin = table.chunk(2, -1)
    arguments = {"input": x, "pos_ids": positions, "sin_table": sin, "cos_table": cos}
    expected = rotary.reference(x, positions.expand(tokens), table, not flag)
    arguments |= {"is_neox": flag, "out": poisoned(x.shape, dtype)}
    return arguments, lambda r: rotary.assert_rotated(r.out, expected)


def write_of(draw, head_size=None, quantizes=True, per_head=False):
    page_size = draw.size(17, 1)
    tokens = draw.size(min(PAGES * page_size, 33))
    format_ = draw.one_of("auto", "fp8", "fp8_e5m2") if quantizes else "auto"
    sizes = {
        "heads": draw.size(4, 1),
        "head_size": head_size or draw.size(129, 1),
        "page_size": page_size,
    }
    options = {"format": format_, "typed": format_ != "auto" and draw.flag(), "per_head": per_head}
    return Write(draw.float_dtype(), tokens, index=draw.index_dtype(), **sizes, **options)


def cache_write(write, arrangements, names=("key", "value", "key_cache", "value_cache")):
    caches = (arrange(cache) for arrange, cache in zip(arrangements, write.before, strict=True))
    arguments = dict(zip(names, (*write.tokens, *caches), strict=True)) | {
        "slot_mapping": write.slots
    }
    if "key" in names:
        arguments |= {
            "k_scale": write.scales[0],
            "v_scale": write.scales[1],
            "kv_cache_dtype": write.format,
        }
    return arguments, lambda r: write.verify([getattr(r, name) for name in names[2:]], arrangements)


def reshape_and_cache_flash(draw):
    return cache_write(write_of(draw, per_head=draw.flag()), [torch.clone] * 2)


def reshape_and_cache(draw):
    chunk = draw.one_of(8, 16, 4, 3, 1)
    return cache_write(write_of(draw, chunk * draw.size(9, 1)), paged_layout(chunk))


def paged_caching_infinilm(draw):
    arrangements = [lambda cache: cache.transpose(1, 2)] * 2
    return cache_write(
        write_of(draw, quantizes=False), arrangements, ("k", "v", "k_cache", "v_cache")
    )


def rotary_embedding_and_cache(draw):
    head_size, is_neox = 2 * draw.size(64, 1), draw.flag()
    write = write_of(draw, head_size, quantizes=False)
    key = write.tokens[0].div_(30)
    query = draw.values((len(key), draw.size(5), head_size), key.dtype)
    table = rotary.angle_table(draw.one_of(head_size, 2), key.dtype)
    positions = draw.indices([len(key)], rotary.MAX_POSITION)
    arguments, check_caches = cache_write(write, [torch.clone] * 2)
    arguments |= {"positions": positions, "query": query, "head_size": head_size}

    def check(r):
        for actual, x in ((r.query, query), (r.key, key)):
            rotary.assert_rotated(actual, rotary.reference(x, positions, table, is_neox))
        written = write.slots >= 0
        write.after[0].flatten(0, 1)[write.slots[written]] = r.key[written]
        check_caches(r)

    return arguments | {"cos_sin_cache": table, "is_neox": is_neox}, check


def kv_caching_infinilm(draw):
    dtype, batch, heads, dim = draw.float_dtype(), draw.size(4), draw.size(4), draw.size(129)
    new, spare = draw.size(5), draw.size(9)
    tokens = draw.values((2, batch, heads, new, dim), dtype, extremes(dtype))
    caches = draw.values((2, batch, heads, new + spare, dim), dtype)
    lengths, expected = draw.indices([batch], spare + 1), caches.clone()
    for entry, length in enumerate(lengths):
        expected[:, entry, :, length : length + new] = tokens[:, entry]
    arguments = dict(zip(("k", "v", "k_cache", "v_cache"), (*tokens, *caches), strict=True))
    arguments["past_kv_lengths"] = lengths
    return arguments, lambda r: assert_same_bits(torch.stack([r.k_cache, r.v_cache]), expected)


CALLS = {
    call.__name__: call
    for call in (
        rotary_embedding,
        rotary_embedding_infinilm,
        rotary_embedding_and_cache,
        reshape_and_cache,
        reshape_and_cache_flash,
        paged_caching_infinilm,
        kv_caching_infinilm,
    )
}
