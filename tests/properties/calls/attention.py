import math
from functools import partial

import torch

from tests.ops.attention.test_flash_attn_with_kvcache import caches_of
from tests.properties.draw import poisoned
from tests.support import assert_same_bits
from tests.support.attention import Expected, Problem, attend, paged


def problem_of(draw, queries=None, **fixed):
    """`queries` is one number for all sequences, or `None` for a ragged batch."""
    lengths = tuple(
        (draw.size(129) if queries is None else queries, draw.size(256))
        for _ in range(draw.size(4, 1))
    )
    kv_heads, dim = draw.size(2, 1), draw.one_of(64, 128, draw.size(256, 1))
    options = {
        "dtype": draw.float_dtype(),
        "heads": (kv_heads * draw.size(5, 1), kv_heads),
        "dim": dim,
        "value_dim": draw.one_of(dim, dim, draw.size(129, 1)),
        "page": draw.maybe(draw.size(64, 1)),
        "causal": draw.flag(),
        "window": tuple(draw.one_of(-1, draw.size(200)) for _ in range(2)),
        "scale": draw.one_of(None, 0.05, -0.1),
        "softcap": draw.one_of(0.0, 0.0, 4.0),
        "alibi": draw.one_of(None, None, "head", "sequence"),
        "fp8": draw.one_of(None, None, None, torch.float8_e4m3fn, torch.float8_e5m2),
        "indices": draw.index_dtype(),
    }
    return Problem(lengths, **options | fixed)


# What the older interfaces cannot express.
PLAIN = {"softcap": 0.0, "fp8": None, "value_dim": None, "scale": 0.1}


def flash_options(problem):
    options = {
        "softmax_scale": problem.scale,
        "causal": problem.causal,
        "window_size": problem.window,
    }
    options |= dict(zip(("k_scale", "v_scale"), problem.fp8_scales, strict=True))
    return options | {"softcap": problem.softcap, "alibi_slopes": problem.slopes}


def packed(problem):
    """`q`, `k`, `v`, both offsets, the block table and the output."""
    q, k, v = map(torch.cat, problem.tensors)
    k, v, table = paged(problem) if problem.page else (k, v, None)
    out = poisoned((*q.shape[:2], problem.out_dim), problem.dtype)
    return q, k, v, problem.offsets(0), problem.offsets(1), table, out


def flash_attn_varlen_func(draw):
    problem = problem_of(draw)
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "block_table", "out"
    arguments = dict(zip(names, packed(problem), strict=True)) | flash_options(problem)
    arguments["max_seqlen_q"], arguments["max_seqlen_k"] = map(
        max, zip(*problem.lengths, strict=True)
    )
    lse = poisoned(arguments["q"].shape[1::-1], torch.float32)
    arguments |= {"return_attn_probs": True, "softmax_lse": lse}
    return arguments, lambda r: Expected.join(problem.expected, torch.cat).check(
        r.out, r.softmax_lse.T
    )


def flash_attention(draw):
    problem = problem_of(draw, alibi=None, **PLAIN)
    names = "query", "key", "value", "cu_seqlens_q", "cu_seqlens_kv", "block_table", "output"
    names += "num_heads", "num_kv_heads", "head_size", "scale", "causal"
    names += "window_left", "window_right", "block_size"
    options = *problem.heads, problem.dim, problem.scale, problem.causal, *problem.window
    arguments = dict(zip(names, (*packed(problem), *options, problem.page or 0), strict=True))
    return arguments, lambda r: Expected.join(problem.expected, torch.cat).check(r.output)


def flash_attn_with_kvcache(draw):
    problem = problem_of(draw, draw.one_of(1, draw.size(33)))
    *caches, table = caches_of(problem)
    q = torch.stack(problem.tensors[0])
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "block_table": table}
    arguments |= {"cache_seqlens": problem.key_lengths(), "num_splits": draw.one_of(0, 1, 5)}
    if not problem.fp8 and draw.flag():  # The last keys arrive with the call.
        new = draw.size(min(keys for _, keys in problem.lengths))
        for name, sequences in zip("kv", problem.tensors[1:], strict=True):
            arguments[name] = torch.stack([x[len(x) - new :] for x in sequences])
            arguments[f"{name}_cache"] = before = arguments[f"{name}_cache"].clone()
            for entry, x in enumerate(sequences):
                places = torch.arange(len(x) - new, len(x))
                page = before.shape[1]
                before[entry if table is None else table[entry, places // page], places % page] = 9
        arguments["cache_seqlens"] -= new
    arguments["out"] = poisoned((*q.shape[:3], problem.out_dim), problem.dtype)

    def check(r):
        Expected.join(problem.expected, torch.stack).check(r.out)
        assert_same_bits(r.k_cache, caches[0])
        assert_same_bits(r.v_cache, caches[1])

    return arguments | flash_options(problem), check


def paged_attention(draw, is_prefill):
    fixed = {
        "causal": True,
        "window": (-1, -1),
        "page": draw.size(64, 1),
        "alibi": draw.maybe("head"),
    }
    problem = problem_of(draw, None if is_prefill else 1, **PLAIN, **fixed)
    q, k, v, offsets, _, table, out = packed(problem)
    arguments = {"q": q, "k_cache": k.transpose(1, 2), "v_cache": v.transpose(1, 2), "out": out}
    arguments |= {"block_tables": table, "seq_lens": problem.key_lengths(), "scale": problem.scale}
    arguments |= {"alibi_slopes": problem.slopes} | (
        {"cum_seq_lens_q": offsets} if is_prefill else {}
    )
    return arguments, lambda r: Expected.join(problem.expected, torch.cat).check(r.out)


def scaled_dot_product_attention(draw):
    dtype, batch, queries, keys = (
        draw.float_dtype(),
        draw.shape(0, 2, 4),
        draw.size(129),
        draw.size(256),
    )
    kv_heads, group, dim = draw.size(2, 1), draw.size(3, 1), draw.one_of(64, draw.size(129))
    q = draw.values((*batch, kv_heads * group, queries, dim), dtype)
    k, v = (draw.values((*batch, kv_heads, keys, d), dtype) for d in (dim, draw.one_of(dim, 24)))
    mask_shape = (*draw.broadcasting_to(q.shape[:-2]), draw.one_of(queries, 1), keys)
    mask = draw.one_of(
        None, torch.rand(mask_shape) > 0.5, draw.values(mask_shape, dtype, [-math.inf])
    )
    is_causal, scale = mask is None and draw.flag(), draw.one_of(None, -0.1)
    bias = torch.full((queries, keys), -math.inf if is_causal else 0).triu(1).double()
    if mask is not None:
        bias = bias + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    expected = attend(q, k, v, scale=scale, bias=bias)
    arguments = {"query": q, "key": k, "value": v, "attn_mask": mask, "is_causal": is_causal}
    arguments |= {
        "scale": scale,
        "enable_gqa": group > 1,
        "out": poisoned(expected.out.shape, dtype),
    }
    return arguments, lambda r: expected.check(r.out)


CALLS = {
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "flash_attention": flash_attention,
    "flash_attn_with_kvcache": flash_attn_with_kvcache,
    "paged_attention_infinilm": partial(paged_attention, is_prefill=False),
    "paged_attention_prefill_infinilm": partial(paged_attention, is_prefill=True),
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
