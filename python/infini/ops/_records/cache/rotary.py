import math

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
from infini.ops._records.sample import HEAD_DIM, HEADS, KV_HEADS

MAX_POSITION = 37


def angle_table(width: int, dtype: torch.dtype) -> torch.Tensor:
    angles = 6 * torch.rand(MAX_POSITION, width // 2, dtype=torch.float64)
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype)


def rotated(
    heads: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    is_neox: bool,
    offset: int = 0,
    inverse: bool = False,
) -> torch.Tensor:
    """`heads` is `[*positions.shape, heads, head_size]`."""
    result = heads.double().clone()
    cos, sin = table.double()[positions.long()].unsqueeze(-2).chunk(2, -1)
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
    for before, after in ((a.query, r.query), (a.key, r.key)):
        if before is not None:
            count = math.prod(before.shape[a.positions.ndim :]) // a.head_size
            heads = before.reshape(*a.positions.shape, count, a.head_size)
            turn = a.positions, a.cos_sin_cache, a.is_neox, offset, inverse
            assert_rotated(after, rotated(heads, *turn))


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
        return {
            "positions": draw.indices(tokens, MAX_POSITION),
            **{name: x.flatten(-2) if is_flat else x for name, x in heads.items()},
            "head_size": head_size,
            "cos_sin_cache": angle_table(width, draw.float_dtype()),
            "is_neox": draw.flag(),
            "rope_dim_offset": draw.one_of(0, head_size - width),
            "inverse": draw.flag(),
        }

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
