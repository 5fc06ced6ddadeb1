"""Every operator that writes a KV cache, but for attention."""

import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_same_bits, cases, smoke

PAGES = 6
FORMATS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Write:
    """One call's tokens, and `[N, P, G, D]` caches as they are before and after it."""

    def __init__(self, dtype, tokens=9, slots=None, heads=2, head_size=32, page_size=4, **options):
        self.layout, self.format = (
            options.get("layout", "contiguous"),
            options.get("format", "auto"),
        )
        self.tokens = (30 * torch.randn(2, tokens, heads, head_size)).to(dtype)
        pages = options.get("pages", PAGES)
        self.slots = torch.randperm(pages * page_size)
        if "first_place" in options:  # As in a prompt, the tokens fill one page after another.
            in_turn = torch.randperm(pages)[:, None] * page_size + torch.arange(page_size)
            self.slots = in_turn.flatten()[options["first_place"] :]
        self.slots = self.slots[: tokens if slots is None else slots]
        self.slots = self.slots.to(options.get("index", torch.int64))
        self.slots[1:2] = -1
        self.scales = 0.1 + torch.rand(2, heads if options.get("per_head") else 1)
        if options.get("equal_scales"):
            self.scales[1] = self.scales[0]
        stored = self.tokens
        if self.format != "auto":
            largest = torch.finfo(FORMATS[self.format]).max
            stored = (stored.float() / self.scales[:, None, :, None]).clamp(-largest, largest)
            stored = stored.to(FORMATS[self.format]).view(torch.uint8)
        self.before = torch.randint(100, (2, pages, page_size, heads, head_size)).to(stored.dtype)
        self.after = self.before.clone()
        for token, slot in enumerate(self.slots.tolist()):
            if slot >= 0:
                self.after[:, slot // page_size, slot % page_size] = stored[:, token]
        if options.get("typed"):
            self.before, self.after = (
                x.view(FORMATS[self.format]) for x in (self.before, self.after)
            )

    def inputs(self, target):
        """Key, value, slots, and the two scales."""
        return [target.input(x, self.layout) for x in (*self.tokens, self.slots, *self.scales)]

    def caches(self, target, arrangements):
        pairs = zip(arrangements, self.before, strict=True)
        return [target.inout(arrange(cache), self.layout) for arrange, cache in pairs]

    def verify(self, caches, arrangements):
        for cache, arrange, expected in zip(caches, arrangements, self.after, strict=True):
            assert_same_bits(cache, arrange(expected))


CASES = [
    smoke({"head_size": 128, "page_size": 16}),
    *({"layout": layout} for layout in LAYOUTS),
    {"heads": 1, "head_size": 46, "page_size": 3, "index": torch.int32},
    {"tokens": 290, "page_size": 50},
    {"slots": 5},
    {"tokens": 0},
    smoke({"format": "fp8"}),
    {"format": "fp8_e4m3", "typed": True, "layout": "offset"},
    {"format": "fp8_e5m2", "typed": True},
]


@cases("dtype", FLOATS)
@cases("options", [*CASES, {"format": "fp8", "per_head": True, "heads": 3}])
def test_reshape_and_cache_flash(target, options, dtype):
    write, arrangements = Write(dtype, **options), [torch.clone] * 2
    caches = write.caches(target, arrangements)
    target.run(ops.reshape_and_cache_flash, *write.inputs(target), write.format, *caches)
    write.verify(caches, arrangements)


@cases("format", ["auto", "fp8"])
def test_the_order_of_vllm_with_one_tensor_for_both_scales(target, format):
    write, arrangements = Write(torch.float16, format=format, equal_scales=True), [torch.clone] * 2
    key, value, slots, scale, _ = write.inputs(target)
    caches = write.caches(target, arrangements)
    target.run(ops.reshape_and_cache_flash, key, value, *caches, slots, format, scale, scale)
    write.verify(caches, arrangements)


def test_only_an_fp8_cache_needs_scales(target):
    flash, paged = ops.reshape_and_cache_flash, ops.reshape_and_cache
    for operator, arrangements in [(flash, [torch.clone] * 2), (paged, paged_layout(8))]:
        write = Write(torch.float16)
        key, value, slots, *_ = write.inputs(target)
        caches = write.caches(target, arrangements)
        target.run(operator, key, value, *caches, slots, "auto", None, None)
        write.verify(caches, arrangements)
        caches = Write(torch.float16, format="fp8").caches(target, arrangements)
        arguments = key, value, *caches, slots, "fp8", None, None
        target.refuses(ValueError, "k_scale must be given", operator, *arguments)


@cases("layout", ["contiguous", "padded", "offset"])
def test_a_write_that_the_cpu_makes_past_its_caches(target, layout):
    write = Write(torch.float32, tokens=520, heads=8, head_size=256, page_size=87, layout=layout)
    caches = write.caches(target, [torch.clone] * 2)
    target.run(ops.reshape_and_cache_flash, *write.inputs(target), write.format, *caches)
    write.verify(caches, [torch.clone] * 2)


def paged_layout(chunk):
    return [
        lambda cache: cache.unflatten(3, (-1, chunk)).permute(0, 2, 3, 1, 4),
        lambda cache: cache.permute(0, 2, 3, 1),
    ]


@pytest.mark.slots(1)
@cases("dtype", [torch.float32, torch.bfloat16])
@cases("options", [*CASES, {"chunk": 4}, {"chunk": 32}, {"page_size": 1, "tokens": 5}])
def test_reshape_and_cache(target, options, dtype):
    write = Write(dtype, **options)
    usual_chunk = math.gcd(16 // write.before.itemsize, write.before.shape[-1])
    arrangements = paged_layout(options.get("chunk", usual_chunk))
    caches = write.caches(target, arrangements)
    key, value, slots, *scales = write.inputs(target)
    target.run(ops.reshape_and_cache, key, value, *caches, slots, write.format, *scales)
    write.verify(caches, arrangements)


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("format", ["auto", "fp8"])
@cases("slots", [{}, {"first_place": 0}, {"first_place": 5, "index": torch.int32}])
@cases("tokens, heads, head_size", [(63, 8, 128), (64, 8, 128), (193, 3, 80)])
def test_many_tokens_go_to_token_minor_pages(
    target, tokens, heads, head_size, slots, format, dtype
):
    options = {"pages": 40, "format": format, "layout": "padded", **slots}
    write = Write(dtype, tokens, None, heads, head_size, 16, **options)
    arrangements = paged_layout(16 // write.before.itemsize)
    caches = write.caches(target, arrangements)
    key, value, slots, *scales = write.inputs(target)
    kernels = target.run(ops.reshape_and_cache, key, value, *caches, slots, format, *scales)
    assert target.device == "cpu" or kernels == ["portable/WriteCacheByTile"]
    write.verify(caches, arrangements)


def test_a_slot_out_of_range_among_many(target):
    tokens, scale = target.input(torch.ones(64, 8, 128)), target.input([1.0])
    caches = [target.inout(arrange(torch.zeros(4, 16, 8, 128))) for arrange in paged_layout(4)]
    arguments = tokens, tokens, *caches, target.input(torch.arange(1, 65)), "auto", scale, scale
    target.reports_bad_index("slot_mapping holds 64", ops.reshape_and_cache, *arguments)
    assert caches[1].sum() == (0 if target.device == "cpu" else 63 * 8 * 128)


@pytest.mark.slots(1)
def test_kv_cache_dtype_may_come_last(target):
    write, arrangements = Write(torch.float16, format="fp8"), paged_layout(16)
    caches = write.caches(target, arrangements)
    key, value, slots, *scales = write.inputs(target)
    target.run(ops.reshape_and_cache, key, value, *caches, slots, *scales, "fp8")
    write.verify(caches, arrangements)


@cases("options", [CASES[0], {"layout": "odd", "index": torch.int32}])
def test_paged_caching_infinilm(target, options):
    write, arrangements = Write(torch.float16, **options), [lambda cache: cache.transpose(1, 2)] * 2
    caches = write.caches(target, arrangements)
    target.run(ops.paged_caching_infinilm, *write.inputs(target)[:3], *caches)
    write.verify(caches, arrangements)


@cases("new, layout", [smoke(1, "contiguous"), (3, "padded"), (3, "transposed"), (0, "contiguous")])
def test_kv_caching_infinilm(target, new, layout):
    tokens, expected = torch.randn(2, 3, 2, new, 16).half(), torch.randn(2, 3, 2, 8, 16).half()
    inputs = [target.input(x, layout) for x in tokens]
    caches, lengths = [target.inout(x, layout) for x in expected], [0, 8 - new, 2]
    target.run(ops.kv_caching_infinilm, *inputs, target.input(lengths), *caches)
    for entry, length in enumerate(lengths):
        expected[:, entry, :, length : length + new] = tokens[:, entry]
    assert_same_bits(torch.stack(caches), expected)


@cases("bad", [16, -1])
def test_an_append_that_does_not_fit(target, bad):
    k = target.input(torch.ones(2, 1, 1, 8))
    caches = [target.inout(torch.zeros(2, 1, 16, 8)) for _ in "kv"]
    arguments = k, k, target.input([bad, 1]), *caches
    pattern = rf"past_kv_lengths holds {bad},.*\[0, 16\)"
    target.reports_bad_index(pattern, ops.kv_caching_infinilm, *arguments)
    assert not any(cache[0].any() or cache[1, :, 0].any() for cache in caches)


def write_flash(target, tokens, slots, cache, scale=1.0, format="auto"):
    """The operator and its arguments, with one tensor as both key and value."""
    tokens, scale = target.input(tokens), target.input([scale])
    caches = [target.inout(cache) for _ in "kv"]
    return (
        ops.reshape_and_cache_flash,
        tokens,
        tokens,
        target.input(slots),
        scale,
        scale,
        format,
        *caches,
    )


def test_padding_is_skipped(target):
    tokens, cache = torch.tensor([1.0, 2, 3]).view(3, 1, 1), torch.full((2, 2, 1, 1), 9.0)
    call = write_flash(target, tokens, [2, -1, 0], cache)
    target.run(*call)
    assert call[-1].flatten().tolist() == [3, 9, 1, 9]


@cases("bad", [4, -2, 2**32])
def test_a_slot_out_of_range(target, bad):
    call = write_flash(target, torch.ones(2, 1, 8), [1, bad], torch.zeros(2, 2, 1, 8))
    target.reports_bad_index(rf"slot_mapping holds {bad},.*\[0, 4\)", *call)
    assert call[-1].sum() == (0 if target.device == "cpu" else 8)


@cases(
    "format, expected",
    [
        ("fp8", [48, 60, 126, 254, 126, 127, 0, 128]),
        ("fp8_e5m2", [56, 62, 96, 224, 123, 127, 0, 128]),
    ],
)
def test_fp8_stores_the_scaled_value_saturated(target, format, expected):
    tokens = torch.tensor([[[1, 3, 1000, -1000, math.inf, math.nan, 0, -0.0]]])
    call = write_flash(target, tokens, [0], torch.zeros(1, 1, 1, 8, dtype=torch.uint8), 2.0, format)
    target.run(*call)
    assert call[-1].flatten().tolist() == expected


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 16, dtype=torch.float16, device=target.device)
    both = memory.as_strided((2, 5, 1, 1, 8), (8, 2**30, 8, 8, 1)).zero_()
    k, slots = target.input(torch.ones(1, 1, 8).half()), target.input([4])
    target.run(ops.paged_caching_infinilm, k, k, slots, *both)
    assert both.sum(-1).flatten().tolist() == [0, 0, 0, 0, 8] * 2


@cases("is_neox", [True, False])
@cases(
    "dtype, options",
    [
        smoke(torch.bfloat16, {"head_size": 128}),
        (torch.float32, {"tokens": 70, "page_size": 16}),
        (torch.float16, {"width": 16, "slots": 5, "index": torch.int32}),
        (torch.bfloat16, {"format": "fp8", "per_head": True, "width": 16}),
        (
            torch.float32,
            {"tokens": 3700, "page_size": 700, "heads": 3, "head_size": 64, "width": 32},
        ),
        (torch.float16, {"layout": "strided"}),
        (torch.float16, {"head_size": 46}),
        smoke(torch.bfloat16, {"head_size": 128, "norms": True}),
        (torch.float32, {"tokens": 3, "heads": 1, "norms": True, "sections": [2, 8, 6]}),
        (torch.float16, {"format": "fp8", "slots": 5, "norms": True}),
        (torch.float16, {"width": 16, "sections": [3, 0, 5]}),
        (torch.float16, {"width": 16, "norms": True}),
        (torch.bfloat16, {"head_size": 256, "width": 64, "norms": True, "sections": [11, 11, 10]}),
        (torch.float16, {"head_size": 48, "width": 16, "norms": True}),
    ],
)
def test_the_fused_operator_gives_the_bits_of_the_pair(target, dtype, options, is_neox):
    write = Write(dtype, **options)
    _, tokens, heads, head_size = write.tokens.shape
    values = torch.cat([torch.randn(tokens, 3 * heads, head_size).to(dtype), *write.tokens], 1)
    variation = {"mrope_section": options.get("sections", [])}
    if options.get("norms"):
        weights = [target.input(torch.randn(head_size).to(dtype)) for _ in "qk"]
        variation |= dict(zip(["q_weight", "k_weight"], weights, strict=True))
    positions = target.input(torch.randint(20, (3, tokens) if "sections" in options else (tokens,)))
    table = target.input(torch.randn(20, options.get("width", head_size)))
    slots, *scales = write.inputs(target)[2:]
    results = []
    for is_fused in (True, False):
        qkv, caches = target.inout(values), write.caches(target, [torch.clone] * 2)
        query, key, value = qkv.split([3 * heads, heads, heads], 1)
        rotation, rest = (head_size, table, is_neox), (write.format, *caches)
        if is_fused:
            given_scales = (None, None) if write.format == "auto" else scales
            arguments = query, key.flatten(1), value.flatten(1), *rotation, slots, *given_scales
            kernels = target.run(
                ops.rotary_embedding_and_cache, positions, *arguments, *rest, **variation
            )
            is_general = head_size in (46, 48)
            assert ("WriteCache" in "".join(kernels)) == (target.device == "cpu" or is_general)
        else:
            target.run(ops.rotary_embedding, positions, query, key, *rotation, **variation)
            target.run(ops.reshape_and_cache_flash, key, value, slots, *scales, *rest)
        results.append([qkv, *caches])
    for fused, unfused in zip(*results, strict=True):
        assert_same_bits(fused, unfused)


@cases("name, positions, slots", [("positions", [0, 3], [0, 1]), ("slot_mapping", [0, 1], [0, 3])])
def test_the_fused_operator_checks_both_indices(target, name, positions, slots):
    qkv = [target.inout(torch.ones(2, 16)) for _ in "qkv"]
    caches = [target.inout(torch.zeros(1, 3, 1, 16)) for _ in "kv"]
    rotation = target.input(positions), *qkv, 16, target.input(torch.ones(3, 16)), True
    arguments = *rotation, target.input(slots), None, None
    operator = ops.rotary_embedding_and_cache
    target.reports_bad_index(f"{name} holds 3", operator, *arguments, "auto", *caches)
    target.refuses(
        ValueError, "k_scale and v_scale must be given", operator, *arguments, "fp8", *caches
    )


FP8 = {"kv_cache_dtype": "fp8"} | dict.fromkeys(
    ["key_cache", "value_cache"], torch.zeros(3, 4, 2, 8).byte()
)


@cases(
    "change, error, pattern",
    [
        ({"value": torch.ones(5, 2, 4)}, ValueError, r"value must have shape \[5, 2, 8\]"),
        ({"slot_mapping": torch.arange(6)}, ValueError, r"slot_mapping .*at most 5 .*got \[6\]"),
        ({"slot_mapping": torch.ones(5)}, TypeError, "slot_mapping must have dtype.*got float32"),
        ({"key_cache": torch.ones(3, 2, 4, 8)}, ValueError, r"key_cache .*got \[3, 2, 4, 8\]"),
        ({"value_cache": torch.ones(2, 4, 2, 8)}, ValueError, r"value_cache .*got \[2, 4, 2, 8\]"),
        ({"value_cache": torch.ones(3, 4, 2, 8).half()}, TypeError, "value_cache .*got float16"),
        ({"kv_cache_dtype": "int4"}, ValueError, "kv_cache_dtype must be .*got 'int4'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "key_cache must have dtype uint8 .*got float32"),
        (FP8 | {"k_scale": torch.ones(3)}, ValueError, r"k_scale .*\[2\], got \[3\]"),
        (FP8 | {"v_scale": torch.ones(1).half()}, TypeError, "v_scale .*got float16"),
    ],
)
def test_errors(target, change, error, pattern):
    arguments = {"slot_mapping": torch.arange(5), "kv_cache_dtype": "auto"}
    arguments |= dict.fromkeys(["key", "value"], torch.ones(5, 2, 8))
    arguments |= dict.fromkeys(["k_scale", "v_scale"], torch.ones(1))
    arguments |= dict.fromkeys(["key_cache", "value_cache"], torch.zeros(3, 4, 2, 8))
    arguments = {
        name: target.inout(x) if torch.is_tensor(x) else x
        for name, x in (arguments | change).items()
    }
    target.refuses(error, f"flash: {pattern}", ops.reshape_and_cache_flash, **arguments)


@pytest.mark.parametrize(
    ("key_shape", "value_shape", "pattern"),
    [
        ((3, 2, 2, 4, 3), (3, 2, 8, 4), "key_cache must end in a divisor of the head size 8"),
        ((3, 2, 1, 4, 4), (3, 2, 8, 4), r"key_cache must have shape \[3, 2, 2, 4, 4\]"),
        ((3, 2, 2, 4, 4), (3, 2, 4, 8), r"value_cache must have shape \[3, 2, 8, 4\]"),
    ],
)
def test_paged_layout_errors(target, key_shape, value_shape, pattern):
    key, scale = target.input(torch.ones(1, 2, 8)), target.input([1.0])
    caches = [target.inout(torch.zeros(shape)) for shape in (key_shape, value_shape)]
    arguments = key, key, *caches, target.input([0]), "auto", scale, scale
    target.refuses(ValueError, pattern, ops.reshape_and_cache, *arguments)
