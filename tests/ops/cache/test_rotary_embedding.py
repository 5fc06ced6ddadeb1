"""`rotary_embedding` and `rotary_embedding_infinilm`."""

import pytest
import torch

from infini import ops
from infini.ops._records.norm.rms_norm import rms_norm
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke

MAX_POSITION = 37
AXES = {"positions": torch.zeros(3, 2, dtype=torch.int64)}


def angle_table(width, dtype):
    angles = 6 * torch.rand(MAX_POSITION, width // 2, dtype=torch.float64)
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


def reference(heads, positions, table, is_neox, offset=0, inverse=False):
    """`heads` is `[*positions.shape, heads, head_size]`."""
    result = heads.double().clone()
    cos, sin = table.double()[positions].unsqueeze(-2).chunk(2, -1)
    sin = -sin if inverse else sin
    turning = result[..., offset : offset + table.shape[-1]]
    x, y = turning.chunk(2, -1) if is_neox else (turning[..., ::2], turning[..., 1::2])
    x[...], y[...] = x * cos - y * sin, y * cos + x * sin
    return result


def assert_rotated(actual, expected):
    # The two products cancel, but in fp32.
    scale = torch.finfo(torch.float32).eps / torch.finfo(actual.dtype).eps
    assert_close(actual, expected.reshape(actual.shape), scale=8 * scale)


def check(target, dtype, is_neox, tokens=(5,), head_size=64, width=None, **options):
    layout, offset = options.get("layout", "contiguous"), options.get("offset", 0)
    inverse, heads = options.get("inverse", False), options.get("heads", (3, 2))
    table = angle_table(head_size if width is None else width, options.get("table", dtype))
    positions = torch.randint(MAX_POSITION, tokens, dtype=options.get("index", torch.int64))
    values = [torch.randn(*tokens, count, head_size).to(dtype) for count in heads]
    tensors = [target.inout(x.flatten(-2) if options.get("flat") else x, layout) for x in values]
    query, key = (*tensors, None)[:2]
    arguments = target.input(positions, layout), query, key, head_size, target.input(table, layout)
    target.run(ops.rotary_embedding, *arguments, is_neox, offset, inverse)
    for tensor, before in zip(tensors, values, strict=True):
        assert_rotated(tensor, reference(before, positions, table, is_neox, offset, inverse))


@pytest.mark.slots(1)
@cases("is_neox", [True, False])
@cases("dtype", FLOATS)
@cases(
    "options",
    [
        smoke({"head_size": 128, "flat": True}),
        *({"layout": layout, "tokens": (2, 3)} for layout in LAYOUTS),
        *({"head_size": size} for size in (2, 16, 46, 80)),
        {"width": 32, "offset": 16, "inverse": True},
        {"width": 16, "offset": 3, "head_size": 21, "inverse": True, "flat": True},
        {"table": torch.float32, "index": torch.int32, "heads": (4,)},
    ],
)
def test_rotary_embedding(target, options, dtype, is_neox):
    check(target, dtype, is_neox, **options)


@pytest.mark.slots(1)
@cases(
    "options",
    [
        *({"table": table} for table in (torch.float16, torch.bfloat16, torch.float64)),
        {"tokens": (300,), "heads": (7, 1)},
        # Around the size from which a GPU thread turns two heads.
        *({"tokens": (count,), "heads": (31, 3), "head_size": 46} for count in (183, 184)),
        {"tokens": (1060,), "heads": (31, 3), "head_size": 32},
        {"tokens": (0,)},
        {"heads": (0, 2)},
        {"width": 0},
    ],
)
def test_other_tables_and_sizes(target, options):
    check(target, torch.float32, True, **options)


@pytest.mark.slots(1)
@cases("is_neox", [True, False])
@cases("dtype", FLOATS)
@cases(
    "options",
    [
        smoke({"head_size": 128}),
        *({"head_size": size} for size in (16, 46, 96, 256, 512, 1024)),
        {"layout": "strided"},
        {"tokens": 1, "heads": (1, 1), "head_size": 32},
        {"tokens": 0},
        {"tokens": 531, "heads": (31, 3), "head_size": 128},  # A GPU thread takes two heads.
        {"width": 32, "offset": 16, "weight_bias": 1.0},
        {"width": 64, "head_size": 256, "weight_bias": 1.0},  # Only the start of a head turns.
        {"width": 48, "weights": "k"},
        {"width": 32, "head_size": 72},
        {"width": 0},
        {"weights": "q", "weight_bias": 1.0},
        {"weights": "k"},
        {"weight_dtype": torch.float64},
    ],
)
def test_norms(target, options, dtype, is_neox):
    head_size, layout = options.get("head_size", 64), options.get("layout", "contiguous")
    tokens, offset = options.get("tokens", 5), options.get("offset", 0)
    bias, table = (
        options.get("weight_bias", 0.0),
        angle_table(options.get("width", head_size), dtype),
    )
    positions = torch.randint(MAX_POSITION, (tokens,))
    values = [
        (3 * torch.randn(tokens, n, head_size)).to(dtype) for n in options.get("heads", (3, 2))
    ]
    weights = {
        name: torch.randn(head_size).to(options.get("weight_dtype", dtype))
        for name in options.get("weights", "qk")
    }
    tensors = [target.inout(x, layout) for x in values]
    arguments = target.input(positions), *tensors, head_size, target.input(table), is_neox, offset
    given = {f"{name}_weight": target.input(weight, layout) for name, weight in weights.items()}
    target.run(ops.rotary_embedding, *arguments, **given, eps=0.5, weight_bias=bias)
    for name, tensor, heads in zip("qk", tensors, values, strict=True):
        if name not in weights:
            assert_rotated(tensor, reference(heads, positions, table, is_neox, offset))
        elif tokens:
            heads = rms_norm(heads, weights[name], 0.5, bias)
            expected = reference(heads, positions, table, is_neox, offset)
            assert_close(tensor, expected, scale=float(heads.abs().max()), terms=head_size)


@pytest.mark.cuda
@cases("has_norms, sections", [(True, []), (False, [24, 20, 20]), (True, [24, 20, 20])])
def test_many_tokens_of_which_a_gpu_thread_takes_four_heads(target, has_norms, sections):
    tokens, table = 2120, target.input(angle_table(128, torch.bfloat16))
    positions = target.input(torch.randint(MAX_POSITION, (3, tokens) if sections else (tokens,)))
    values = [torch.randn(tokens, count, 128).bfloat16() for count in (31, 3)]
    weight = target.input(torch.randn(128).bfloat16()) if has_norms else None
    options = {"q_weight": weight, "k_weight": weight, "mrope_section": sections}
    whole, divided = ([target.inout(x) for x in values] for _ in range(2))
    target.run(ops.rotary_embedding, positions, *whole, 128, table, True, **options)
    for first in range(0, tokens, 500):
        part = slice(first, first + 500)
        heads = (x[part] for x in divided)
        target.run(ops.rotary_embedding, positions[..., part], *heads, 128, table, True, **options)
    for actual, expected in zip(whole, divided, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.slots(1)
def test_a_normalized_head_is_rounded_before_it_turns(target):
    # The first side becomes 1 + 2^-9, which is 1 in bf16, and the second side 1.
    query = target.inout(torch.ones(1, 1, 16, dtype=torch.bfloat16))
    weight = target.input(torch.tensor([2**-9] * 8 + [0] * 8, dtype=torch.bfloat16))
    arguments = target.input([0]), query, None, 16, target.input(torch.ones(1, 16)), True
    target.run(ops.rotary_embedding, *arguments, q_weight=weight, eps=0.0, weight_bias=1.0)
    assert query.flatten().tolist() == [0] * 8 + [2] * 8


@pytest.mark.slots(1)
@cases("is_neox", [True, False])
@cases("dtype", [torch.bfloat16, torch.float32])
@cases(
    "sections, interleaved, axes",
    [
        smoke([3, 8, 5], False, "0001111111122222"),
        ([6, 5, 5], True, "0120120120120120"),
        ([10, 2, 4], True, "0120120020020000"),
        ([1, 1, 6], True, "01200200"),
        ([0, 3, 0], False, "111"),
        ([2, 2, 1], True, "01201"),
    ],
)
def test_three_axes(target, sections, interleaved, axes, dtype, is_neox):
    table, positions = angle_table(2 * len(axes), dtype), torch.randint(MAX_POSITION, (3, 5))
    values = [torch.randn(5, count, 32).to(dtype) for count in (3, 2)]
    tensors = [target.inout(x) for x in values]
    arguments = target.input(positions, "padded"), *tensors, 32, target.input(table), is_neox
    options = {"mrope_section": sections, "mrope_interleaved": interleaved, "inverse": True}
    target.run(ops.rotary_embedding, *arguments, **options)
    by_token = torch.stack([table[positions[int(a)], i] for i, a in enumerate(2 * axes)], 1)
    for tensor, before in zip(tensors, values, strict=True):
        assert_rotated(tensor, reference(before, torch.arange(5), by_token, is_neox, inverse=True))


@pytest.mark.slots(1)
def test_norms_and_axes_against_qwen3_5(target):
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    rope = modeling.Qwen3_5TextRotaryEmbedding(modeling.Qwen3_5TextConfig(head_dim=256))
    norm = modeling.Qwen3_5RMSNorm(256).requires_grad_(False)
    weight, positions = norm.weight.uniform_(-1, 0).data, torch.randint(MAX_POSITION, (3, 5))
    values = [torch.randn(5, count, 256) for count in (3, 2)]
    cos, sin = rope(values[0], positions[:, None])
    expected = modeling.apply_rotary_pos_emb(*(norm(x)[None] for x in values), cos, sin, 2)

    angles = torch.arange(MAX_POSITION)[:, None] * rope.inv_freq
    table = target.input(torch.cat([angles.cos(), angles.sin()], -1))
    tensors = [target.inout(x) for x in values]
    options = dict.fromkeys(["q_weight", "k_weight"], target.input(weight))
    options |= {"weight_bias": 1.0, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    target.run(ops.rotary_embedding, target.input(positions), *tensors, 256, table, True, **options)
    for tensor, heads in zip(tensors, expected, strict=True):
        assert_rotated(tensor, heads)


@pytest.mark.slots(1)
@cases("axis", range(3))
def test_a_position_out_of_range_on_one_axis(target, axis):
    values, positions = torch.randn(2, 1, 16), torch.ones(3, 2, dtype=torch.int32)
    positions[axis, 1] = MAX_POSITION
    query, table = target.inout(values), target.input(angle_table(16, torch.float32))
    arguments = target.input(positions), query, None, 16, table, True, 0, False, None, None
    pattern = f"positions holds {MAX_POSITION},"
    target.reports_bad_index(pattern, ops.rotary_embedding, *arguments, 0.0, 0.0, [2, 3, 3])
    assert_same_bits(query[1], values[1])


@pytest.mark.slots(1)
def test_slices_of_one_buffer_with_the_cache_before_head_size(target):
    qkv = target.inout([[1.0, 2, 3, 4] * 3] * 2)
    query, key, _ = qkv.chunk(3, -1)
    table = target.input([[0.0, 0, 1, 1]])
    target.run(ops.rotary_embedding, target.input([0, 0]), query, key, table, 4, True)
    assert qkv.tolist() == [[-3, -4, 1, 2, -3, -4, 1, 2, 1, 2, 3, 4]] * 2


@pytest.mark.slots(1)
@cases("bad", [MAX_POSITION, -1])
def test_a_position_out_of_range(target, bad):
    values = torch.randn(2, 1, 16)
    query, table = target.inout(values), target.input(angle_table(16, torch.float32))
    arguments = target.input([1, bad]), query, None, 16, table, True
    pattern = rf"positions holds {bad},.*\[0, {MAX_POSITION}\)"
    target.reports_bad_index(pattern, ops.rotary_embedding, *arguments)
    assert_same_bits(query[1], values[1])


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 2, dtype=torch.float16, device=target.device)
    query = memory.as_strided((5, 2), (2**30, 1)).copy_(torch.tensor([1, 2]))
    positions, table = target.input([0] * 5), target.input([[0.0, 1.0]])
    target.run(ops.rotary_embedding, positions, query, None, 2, table, True)
    assert query.tolist() == [[-2, 1]] * 5


@cases("flag", [True, False])
@cases(
    "tokens, ids, layout",
    [
        smoke((5,), (5,), "contiguous"),
        ((2, 5), (5,), "padded"),
        ((2, 5), (2, 5), "transposed"),
        ((2, 5), (2, 5), "in place"),
    ],
)
def test_rotary_embedding_infinilm(target, tokens, ids, layout, flag):
    values, table = torch.randn(*tokens, 3, 32).half(), angle_table(32, torch.float16)
    positions = torch.randint(MAX_POSITION, ids, dtype=torch.int32)
    if layout == "in place":
        input = out = target.inout(values)
    else:
        input, out = target.input(values), target.output(values.shape, values.dtype, layout)
    cos, sin = (target.input(half) for half in table.chunk(2, -1))
    target.run(ops.rotary_embedding_infinilm, input, target.input(positions), sin, cos, flag, out)
    assert_rotated(out, reference(values, positions.expand(tokens), table, not flag))


@pytest.mark.slots(1)
@cases(
    "change, error, pattern",
    [
        ({"positions": torch.zeros(2)}, TypeError, "positions must have dtype.*got float32"),
        ({"positions": torch.tensor(0)}, ValueError, r"positions must be \[T\] or \[B, S\]"),
        ({"query": torch.ones(3, 16)}, ValueError, r"query must continue .*\[2\].*got \[3, 16\]"),
        ({"query": torch.ones(2, 12)}, ValueError, r"query must continue .*got \[2, 12\]"),
        ({"key": torch.ones(2, 2, 4)}, ValueError, r"key must continue .*got \[2, 2, 4\]"),
        ({"key": torch.ones(2, 8).half()}, TypeError, "key must have dtype float32.*float16"),
        ({"head_size": 0}, ValueError, "head_size must be positive, got 0"),
        ({"cos_sin_cache": torch.ones(4, 10)}, ValueError, r"cos_sin_cache .*8, got \[4, 10\]"),
        ({"cos_sin_cache": torch.ones(4, 3)}, ValueError, r"cos_sin_cache .*even.*got \[4, 3\]"),
        ({"rope_dim_offset": 5}, ValueError, r"rope_dim_offset must be in \[0, 4\].*got 5"),
        ({"rope_dim_offset": -1}, ValueError, r"rope_dim_offset must be in \[0, 4\].*got -1"),
        ({"q_weight": torch.ones(16)}, ValueError, r"q_weight must have shape \[8\].*got \[16\]"),
        ({"k_weight": torch.ones(8).int()}, TypeError, "k_weight must have dtype.*got int32"),
        ({"k_weight": torch.ones(8), "key": None}, ValueError, "k_weight must be None when key is"),
        ({"mrope_section": [1, 1, 0]}, ValueError, r"positions must be \[3, T\].*got \[2\]"),
        (AXES | {"mrope_section": [1, 1]}, ValueError, "mrope_section must have 3 sizes.*got 2"),
        (AXES | {"mrope_section": [1, 1, 1]}, ValueError, r"mrope_section .*2 pairs.*\[1, 1, 1\]"),
        (AXES | {"mrope_section": [3, 0, -1]}, ValueError, r"mrope_section .*got \[3, 0, -1\]"),
    ],
)
def test_errors(target, change, error, pattern):
    arguments = {
        "positions": torch.arange(2),
        "query": torch.ones(2, 16),
        "key": torch.ones(2, 8),
        "head_size": 8,
        "cos_sin_cache": torch.ones(4, 4),
        "is_neox": True,
    }
    arguments = {
        name: target.inout(x) if torch.is_tensor(x) else x
        for name, x in (arguments | change).items()
    }
    target.refuses(error, f"rotary_embedding: {pattern}", ops.rotary_embedding, **arguments)


@pytest.mark.parametrize("name", ["pos_ids", "sin_table", "cos_table", "out"])
def test_infinilm_shape_errors(target, name):
    shapes = {"input": (2, 1, 8), "pos_ids": (2,), "sin_table": (4, 4), "cos_table": (4, 4)}
    shapes["out"] = shapes["input"]
    shapes[name] = (*shapes[name][:-1], 3)
    arguments = {
        key: target.inout(torch.zeros(shape, dtype=torch.int64 if key == "pos_ids" else None))
        for key, shape in shapes.items()
    }
    pattern = f"{name} must have shape"
    target.refuses(ValueError, pattern, ops.rotary_embedding_infinilm, is_neox=True, **arguments)
