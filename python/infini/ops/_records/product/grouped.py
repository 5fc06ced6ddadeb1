"""One product for each group of rows."""

import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
)
from infini.ops._records.product.reference import assert_product, row_groups, scaled
from infini.ops._records.product.scaled import FP8_TERM_ERROR, random_fp8_factors


def random_ends(draw: Draw, experts: int, m: int) -> torch.Tensor:
    """Some groups are empty, and some rows may follow the last."""
    ends = sorted(draw.one_of(draw.integer(0, m), m, 0) for _ in range(experts))
    return torch.tensor(ends, dtype=draw.index_dtype())


class GroupedMm(Record):
    dtype_note = "the factors may be fp8"

    def sample(self, make: Make) -> Arguments:
        return {
            "mat_a": make.padded_rows(),
            "mat_b": make.values(3, 48, WIDTH, scale=1 / 16).mT,
            "offs": make.ints(3, 3, 4),
            "bias": make.values(3, 48),
            "out": make.out(TOKENS, 48),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, experts = draw.float_dtype(), draw.size(9)
        m, n, k = draw.size(200), draw.size(129), draw.size(256)
        scale_a = scale_b = None
        if dtype != torch.float32 and draw.flag():
            a, b, scale_a, scale_b = random_fp8_factors(draw, m, n, k, (experts,))
        else:
            a, b = draw.values((m, k), dtype), draw.values((experts, n, k), dtype).mT
        return {
            "mat_a": a,
            "mat_b": b,
            "offs": random_ends(draw, experts, m),
            "bias": draw.maybe(draw.values((experts, n), dtype)),
            "scale_a": scale_a,
            "scale_b": scale_b,
            "out": poisoned((m, n), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        is_fp8 = a.scale_a is not None
        left, end = scaled(a.mat_a, a.scale_a) if is_fp8 else a.mat_a, 0
        for expert, rows in row_groups(a.offs):
            right, end = a.mat_b[expert], rows.stop
            if is_fp8:
                right = scaled(right, a.scale_b[expert] if a.scale_b.numel() != 1 else a.scale_b)
            bias = None if a.bias is None else a.bias[expert]
            error = FP8_TERM_ERROR if is_fp8 else 0
            assert_product(r.out[rows], left[rows], right, bias, term_error=error)
        assert_close(r.out[end:], torch.zeros(a.out[end:].shape))

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.out.numel() * a.mat_a.shape[-1])
