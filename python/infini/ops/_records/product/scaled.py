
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


class CutlassScaledMm(Record):
    dtypes = ("float16", "bfloat16")
    dtype_note = "from int8 factors"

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
        return {
            "a": draw.values((m, k), torch.int8),
            "b": draw.values((n, k), torch.int8).T,
            "scale_a": torch.randn(draw.one_of((m, 1), (1,))) / 100,
            "scale_b": torch.randn(draw.one_of((1, n), (1,))) / 100,
            "bias": draw.maybe(draw.values([n], dtype)),
            "out_dtype": dtype,
            "out": poisoned((m, n), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        product = (a.a.double() @ a.b.double()) * a.scale_a * a.scale_b
        if a.bias is None:
            assert_close(r.out, product)
        else:  # A bias of up to 4 can cancel against a product that was rounded in fp32.
            assert_close(r.out, product + a.bias, scale=2**-10)

    def cost(self, a: Values) -> Cost:
        return super().cost(a)._replace(flops=2 * a.out.numel() * len(a.b))
