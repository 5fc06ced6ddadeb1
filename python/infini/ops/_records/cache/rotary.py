import math
from collections.abc import Sequence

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
    poisoned,
    size_bytes,
)
from infini.ops._records.norm.rms_norm import rms_norm
from infini.ops._records.sample import HEAD_DIM, HEADS, KV_HEADS

MAX_POSITION = 37


def angle_table(width: int, dtype: torch.dtype) -> torch.Tensor:
    angles = 6 * torch.rand(MAX_POSITION, width // 2, dtype=torch.float64)
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


def axes_of_pairs(sections: Sequence[int], interleaved: bool) -> list[int]:
    if interleaved:
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections))]
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def rotated(
    heads: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    is_neox: bool,
    offset: int = 0,
    inverse: bool = False,
    axes: Sequence[int] = (),
) -> torch.Tensor:
    """`heads` is `[*tokens, heads, head_size]`. With each pair's axis, `positions` is `[3, T]`."""
    result = heads.double().clone()
    angles = table.double()[positions.long()]
    if axes:
        angles = angles[[*axes, *axes], :, range(2 * len(axes))].T
    cos, sin = angles.unsqueeze(-2).chunk(2, -1)
    sin = -sin if inverse else sin
    turning = result[..., offset : offset + table.shape[-1]]
    x, y = turning.chunk(2, -1) if is_neox else (turning[..., ::2], turning[..., 1::2])
    x[...], y[...] = x * cos - y * sin, y * cos + x * sin
    return result


def assert_rotated(actual: torch.Tensor, expected: torch.Tensor) -> None:
    # The two products cancel, but in fp32.
    scale = torch.finfo(torch.float32).eps / torch.finfo(actual.dtype).eps
    assert_close(actual, expected.reshape(actual.shape), scale=8 * scale)


def verify_rotation(a: Values, r: Values, offset: int = 0, inverse: bool = False) -> None:
    axes = axes_of_pairs(a.mrope_section, a.mrope_interleaved)
    tokens = a.positions.shape[1:] if axes else a.positions.shape
    turn = a.positions, a.cos_sin_cache, a.is_neox, offset, inverse, axes
    for before, after, weight in ((a.query, r.query, a.q_weight), (a.key, r.key, a.k_weight)):
        if before is None:
            continue
        count = math.prod(before.shape[len(tokens) :]) // a.head_size
        heads = before.reshape(*tokens, count, a.head_size)
        if weight is None:
            assert_rotated(after, rotated(heads, *turn))
        elif heads.numel():
            heads = rms_norm(heads, weight, a.eps, a.weight_bias)
            # Both terms of a result were rounded to the dtype before they cancelled.
            expected = rotated(heads, *turn).reshape(after.shape)
            assert_close(after, expected, scale=float(heads.abs().max()), terms=a.head_size)


def random_variation(draw: Draw, call: Arguments) -> Arguments:
    """`call`, perhaps with norms and with three axes."""
    changes: Arguments = {}
    for name in ("query", "key"):
        if name in call and draw.flag():
            dtype = draw.one_of(call[name].dtype, draw.float_dtype(torch.float64))
            changes[f"{name[0]}_weight"] = draw.values([call["head_size"]], dtype)
            changes |= {"eps": draw.one_of(1e-6, 0.1), "weight_bias": draw.one_of(0.0, 1.0)}
    pairs = call["cos_sin_cache"].shape[1] // 2
    if call["positions"].ndim == 1 and pairs and draw.flag():
        first, second = sorted(draw.integer(0, pairs) for _ in range(2))
        changes |= {
            "positions": draw.indices([3, len(call["positions"])], MAX_POSITION),
            "mrope_section": [first, second - first, pairs - second],
            "mrope_interleaved": draw.flag(),
        }
    return call | changes


def sample_rotation(make: Make) -> Arguments:
    angles = make.values(12, HEAD_DIM // 2, dtype=torch.float32)
    return {
        "positions": make.ints(0, 1, 2, 9, 3),
        "query": make.values(TOKENS, HEADS, HEAD_DIM),
        "key": make.values(TOKENS, KV_HEADS, HEAD_DIM),
        "head_size": HEAD_DIM,
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], -1),
    }


class RotaryEmbedding(Record):
    def sample(self, make: Make) -> Arguments:
        return sample_rotation(make) | {"is_neox": True}

    def random(self, draw: Draw) -> Arguments:
        dtype, tokens, head_size = draw.float_dtype(), draw.shape(1, 2, 17), draw.size(129, 2)
        width = draw.one_of(head_size, draw.size(head_size, 2)) // 2 * 2
        names, is_flat = ("query", "key")[: draw.integer(1, 2)], draw.flag()
        heads = {name: draw.values((*tokens, draw.size(5), head_size), dtype) for name in names}
        call = {
            "positions": draw.indices(tokens, MAX_POSITION),
            **{name: x.flatten(-2) if is_flat else x for name, x in heads.items()},
            "head_size": head_size,
            "cos_sin_cache": angle_table(width, draw.float_dtype()),
            "is_neox": draw.flag(),
            "rope_dim_offset": draw.one_of(0, head_size - width),
            "inverse": draw.flag(),
        }
        return random_variation(draw, call)

    def verify(self, a: Values, r: Values) -> None:
        verify_rotation(a, r, a.rope_dim_offset, a.inverse)

    def cost(self, a: Values) -> Cost:
        return Cost(2 * size_bytes(a.query, a.key))


class RotaryEmbeddingInfinilm(Record):
    def sample(self, make: Make) -> Arguments:
        rotation = sample_rotation(make)
        cos, sin = rotation["cos_sin_cache"].chunk(2, -1)
        inputs = {"input": rotation["query"], "pos_ids": rotation["positions"], "is_neox": True}
        return inputs | {
            "sin_table": sin,
            "cos_table": cos,
            "out": make.out(*inputs["input"].shape),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, tokens, head_size = draw.float_dtype(), draw.shape(1, 2, 17), 2 * draw.size(65, 1)
        x = draw.values((*tokens, draw.size(5), head_size), dtype)
        cos, sin = angle_table(head_size, dtype).chunk(2, -1)
        positions = draw.indices(draw.one_of(tokens, tokens[-1:]), MAX_POSITION)
        inputs = {"input": x, "pos_ids": positions, "sin_table": sin, "cos_table": cos}
        return inputs | {"is_neox": draw.flag(), "out": poisoned(x.shape, dtype)}

    def verify(self, a: Values, r: Values) -> None:
        positions = a.pos_ids.expand(a.input.shape[:-2])
        table = torch.cat([a.cos_table, a.sin_table], -1)
        assert_rotated(r.out, rotated(a.input, positions, table, not a.is_neox))

    def cost(self, a: Values) -> Cost:
        return Cost(size_bytes(a.input, a.out))
