"""Products of 8-bit factors with scales."""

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
from infini.ops._records.product.reference import SCALE_BLOCK, assert_product, scaled

# Tensor cores keep few bits of an fp8 sum, between its moves to fp32.
FP8_TERM_ERROR = 2**-10


def random_fp8_factors(
    draw: Draw, m: int, n: int, k: int, experts: tuple[int, ...] = ()
) -> tuple[torch.Tensor, ...]:
    """`a`, `b` and their scales, each by tensor, line or block."""
    depth_blocks, column_blocks = (max(-(-size // SCALE_BLOCK), 1) for size in (k, n))
    shape_a = draw.one_of(1, m), draw.one_of(1, depth_blocks)
    shape_b = *experts, draw.one_of(1, depth_blocks), draw.one_of(1, n, column_blocks)
    a, b = (draw.values(shape, torch.float8_e4m3fn) for shape in ((m, k), (*experts, n, k)))
    return a, b.mT, torch.rand(shape_a) + 0.1, torch.rand(shape_b) + 0.1


class CutlassScaledMm(Record):
    dtypes = ("float16", "bfloat16")
    dtype_note = "from int8 or fp8 factors"

    def sample(self, make: Make) -> Arguments:
        return {
            "a": make.values(TOKENS, WIDTH, dtype=torch.int8),
            "b": make.values(48, WIDTH, dtype=torch.int8).T,
            "scale_a": torch.tensor([1 / 20]),
            "scale_b": torch.tensor([1 / 320]),
            "out_dtype": make.dtype,
            "out": make.out(TOKENS, 48),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, m, n, k = draw.dtype(self.dtypes), draw.size(129), draw.size(129), draw.size(520)
        if draw.flag():
            a, b, scale_a, scale_b = random_fp8_factors(draw, m, n, k)
        else:
            a, b = draw.values((m, k), torch.int8), draw.values((n, k), torch.int8).T
            scale_a, scale_b = (torch.randn(draw.one_of(x, (1,))) / 100 for x in ((m, 1), (1, n)))
        return {
            "a": a,
            "b": b,
            "scale_a": scale_a,
            "scale_b": scale_b,
            "bias": draw.maybe(draw.values([n], dtype)),
            "out_dtype": dtype,
            "out": poisoned((m, n), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        if a.a.dtype != torch.int8:
            factors = scaled(a.a, a.scale_a), scaled(a.b, a.scale_b)
            assert_product(r.out, *factors, a.bias, term_error=FP8_TERM_ERROR)
            return
        product = (a.a.double() @ a.b.double()) * a.scale_a * a.scale_b
        if a.bias is None:
            assert_close(r.out, product)
        else:  # A bias of up to 4 can cancel against a product that was rounded in fp32.
            assert_close(r.out, product + a.bias, scale=2**-10)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.out.numel() * len(a.b))
