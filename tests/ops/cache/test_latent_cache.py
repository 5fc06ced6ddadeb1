"""`concat_and_cache_mla` and `gather_mla_cache`."""

import math

import torch

from infini import ops
from tests.ops.cache.test_kv_cache import FORMATS, Write
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke

FP16, FP32 = torch.float16, torch.float32

CASES = [
    smoke(512, 64, {"page_size": 16}),
    *((48, 16, {"layout": layout}) for layout in LAYOUTS),
    *((latent, rotated, {}) for latent, rotated in ((33, 7), (32, 7), (7, 33), (8, 64), (0, 8))),
    (40, 0, {}),
    (40, None, {"page_size": 3, "index": torch.int32}),
    (128, 32, {"tokens": 290, "page_size": 50}),
    (128, 32, {"tokens": 290, "page_size": 50, "layout": "transposed"}),
    (16, 8, {"slots": 5}),
    (16, 8, {"tokens": 0}),
    smoke(512, 64, {"format": "fp8"}),
    (33, 7, {"format": "fp8_e4m3", "typed": True}),
    (40, None, {"format": "fp8", "layout": "strided"}),
    (48, 16, {"format": "fp8_e5m2", "typed": True}),
]


@cases("dtype", FLOATS)
@cases("latent, rotated, options", CASES)
def test_write(target, latent, rotated, options, dtype):
    write = Write(dtype, heads=1, head_size=latent + (rotated or 0), **options)
    tokens = write.tokens[0, :, 0]
    given = tokens[:, :latent], tokens[:, latent:], write.slots, write.scales[0]
    kv_c, k_pe, *rest = (target.input(x, write.layout) for x in given)
    cache = target.inout(write.before[0, :, :, 0], write.layout)
    k_pe = None if rotated is None else k_pe
    target.run(ops.concat_and_cache_mla, kv_c, k_pe, *rest, write.format, cache)
    assert_same_bits(cache, write.after[0, :, :, 0])


@cases("dtype", FLOATS)
@cases("latent, rotated, options", CASES)
def test_read(target, latent, rotated, options, dtype):
    write = Write(dtype, heads=1, head_size=latent + (rotated or 0), **options)
    cache, slots, scale = write.after[0, :, :, 0], write.slots, write.scales[0]
    out = target.output((len(slots), cache.shape[-1]), dtype, write.layout)
    given = (target.input(x, write.layout) for x in (cache, slots, scale))
    target.run(ops.gather_mla_cache, *given, write.format, out)
    if write.format != "auto":
        cache = (cache.view(FORMATS[write.format]).float() * scale).to(dtype)
    assert_same_bits(out, cache.flatten(0, 1)[slots].masked_fill(slots[:, None] < 0, 0))


@cases("format", ["fp8", "fp8_e5m2"])
@cases("layout", ["contiguous", "strided"])
def test_every_byte_is_read(target, layout, format):
    codes, out = torch.arange(256).byte(), target.output((1, 256), FP32)
    given = target.input(codes[None, None], layout), target.input([0]), target.input([2.0])
    target.run(ops.gather_mla_cache, *given, format, out)
    assert_close(out[0], 2 * codes.view(FORMATS[format]).double())


def test_an_fp8_cache_saturates_and_keeps_nan(target):
    tokens = target.input([[1, 3, 1000, -math.inf, math.nan, 2**-8, 0, -17] * 2])
    slots, scale = target.input([1]), target.input([2.0])
    cache, out = target.output((1, 2, 32), torch.uint8), target.output((1, 32), FP32)
    target.run(ops.concat_and_cache_mla, tokens, tokens, slots, scale, "fp8", cache)
    target.run(ops.gather_mla_cache, cache, slots, scale, "fp8", out)
    assert_close(out[0], [1, 3, 896, -896, math.nan, 2**-8, 0, -16] * 4)


def arguments_of(target, operator, **changes):
    tensors = {"kv_cache": torch.ones(2, 4, 24, dtype=FP16)}
    if operator == ops.gather_mla_cache:
        tensors |= {"slots": torch.tensor([7, 0]), "out": torch.full((2, 24), 2, dtype=FP16)}
    else:
        kv_c, k_pe = torch.full((2, 24), 2, dtype=FP16).split(16, 1)
        tensors |= {"kv_c": kv_c, "k_pe": k_pe, "slot_mapping": torch.tensor([7, 0])}
    given = tensors | {"kv_cache_dtype": "auto"} | changes
    return {name: target.inout(x) if torch.is_tensor(x) else x for name, x in given.items()}


@cases("slot", [8, -2, 2**32])
def test_a_bad_slot_spares_the_other_token(target, slot):
    slots = torch.tensor([slot, 0])
    write = arguments_of(target, ops.concat_and_cache_mla, slot_mapping=slots)
    target.reports_bad_index(f"slot_mapping.*{slot}", ops.concat_and_cache_mla, **write)
    read = arguments_of(target, ops.gather_mla_cache, slots=slots)
    target.reports_bad_index(f"slots.*{slot}", ops.gather_mla_cache, **read)
    if target.device != "cpu":
        assert_close(write["kv_cache"].float().mean(-1).flatten(), [2.0] + [1] * 7)
        assert_close(read["out"], [[0.0] * 24, [1] * 24])


BYTES = {"kv_cache": torch.ones(2, 4, 24).byte(), "kv_cache_dtype": "fp8"}
CACHE_ERRORS = [
    ({"kv_cache": torch.ones(2, 4, 1, 24).half()}, ValueError, "kv_cache must have rank 3"),
    ({"kv_cache": torch.ones(2, 4, 24)}, TypeError, "kv_cache must have dtype float16.*float32"),
    ({"kv_cache_dtype": "int8"}, ValueError, "kv_cache_dtype must be.*got 'int8'"),
    ({"kv_cache_dtype": "fp8"}, TypeError, "kv_cache must have dtype.*got float16"),
    (BYTES, ValueError, "scale must be given for an fp8 cache"),
    (BYTES | {"scale": torch.ones(2)}, ValueError, r"scale must have one element, got \[2\]"),
    (BYTES | {"scale": torch.ones(1).half()}, TypeError, "scale must have dtype float32"),
]
WRITE_ERRORS = [
    ({"kv_c": torch.ones(2, 1, 16).half()}, ValueError, "kv_c must have rank 2"),
    ({"k_pe": torch.ones(2, 1, 8).half()}, ValueError, "k_pe must have rank 2"),
    ({"k_pe": torch.ones(3, 8).half()}, ValueError, r"k_pe must have shape \[2, 8\]"),
    ({"k_pe": torch.ones(2, 8)}, TypeError, "k_pe must have dtype float16.*float32"),
    ({"k_pe": None}, ValueError, r"kv_cache must have rows of 16 \+ 0.*\[2, 4, 24\]"),
    ({"slot_mapping": torch.arange(3)}, ValueError, r"slot_mapping must have at most 2.*\[3\]"),
]
READ_ERRORS = [
    ({"slots": torch.ones(2)}, TypeError, "slots must have dtype.*float32"),
    ({"slots": torch.ones(1, 2).int()}, ValueError, "slots must have rank 1"),
    ({"out": torch.ones(2, 16).half()}, ValueError, r"out must have shape \[2, 24\]"),
    (BYTES | {"out": torch.ones(2, 24).byte()}, TypeError, "out must have dtype.*uint8"),
]


@cases(
    "name, change, error, pattern",
    [
        *(("concat_and_cache_mla", *row) for row in CACHE_ERRORS + WRITE_ERRORS),
        *(("gather_mla_cache", *row) for row in CACHE_ERRORS + READ_ERRORS),
    ],
)
def test_errors(target, name, change, error, pattern):
    operator = getattr(ops, name)
    target.refuses(
        error, f"{name}: {pattern}", operator, **arguments_of(target, operator, **change)
    )
