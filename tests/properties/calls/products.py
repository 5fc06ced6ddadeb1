import math

import torch

from tests.ops.product.test_linear_silu_and_mul import eighths
from tests.properties.draw import poisoned
from tests.support import assert_close
from tests.support.products import assert_product

SPECIAL = math.nan, 0, -0.0, 30


def linear(draw):
    dtype, rows, n, k = draw.float_dtype(), draw.shape(0, 3, 129), draw.size(256), draw.size(520)
    x, weight = draw.values((*rows, k), dtype, SPECIAL), draw.values((n, k), dtype)
    bias = draw.maybe(draw.values([n], dtype))
    arguments = {"input": x, "weight": weight, "bias": bias, "out": poisoned((*rows, n), dtype)}
    return arguments, lambda r: assert_product(r.out, x, weight.T, bias)


def linear_silu_and_mul(draw):
    dtype, rows, n, k = draw.float_dtype(), draw.shape(0, 2, 129), draw.size(129), draw.size(256)
    x, weight = eighths(*rows, k, dtype=dtype), eighths(2 * n, k, dtype=dtype)
    bias = draw.maybe(eighths(2 * n, dtype=dtype))
    product = (x.double() @ weight.double().T + (0 if bias is None else bias)).to(dtype).double()
    expected = torch.nn.functional.silu(product[..., :n]) * product[..., n:]
    arguments = {"input": x, "weight": weight, "bias": bias, "out": poisoned((*rows, n), dtype)}
    return arguments, lambda r: assert_close(r.out, expected)


def matmul(draw):
    dtype, batch, k = draw.float_dtype(), draw.shape(0, 2, 6), draw.size(256)
    a_shape = draw.one_of((*draw.broadcasting_to(batch), draw.size(129), k), (k,))
    b_shape = draw.one_of((*draw.broadcasting_to(batch), k, draw.size(129)), (k,))
    a, b = draw.values(a_shape, dtype), draw.values(b_shape, dtype, SPECIAL)
    out = poisoned((a.float() @ b.float()).shape, dtype)
    return {"input": a, "other": b, "out": out}, lambda r: assert_product(r.out, a, b)


def gemm(draw):
    dtype, batch = draw.float_dtype(), draw.shape(0, 1, 3)
    m, n, k = draw.size(129), draw.size(129), draw.size(256)
    a, b = draw.values((*batch, m, k), dtype, SPECIAL), draw.values((*batch, k, n), dtype)
    c = draw.maybe(draw.values(draw.broadcasting_to((*batch, m, n)), dtype, SPECIAL))
    alpha, beta = draw.one_of(1.0, -0.5), draw.one_of(1.0, 0.0, 3.0)
    trans_a, trans_b = draw.integer(0, 1), draw.integer(0, 1)
    arguments = {"a": a.mT if trans_a else a, "b": b.mT if trans_b else b, "c": c, "alpha": alpha}
    arguments |= {"beta": beta, "trans_a": trans_a, "trans_b": trans_b}
    arguments["y"] = poisoned((*batch, m, n), dtype)
    return arguments, lambda r: assert_product(r.y, a, b, c, alpha, beta)


def cutlass_scaled_mm(draw):
    dtype = draw.one_of(torch.float16, torch.bfloat16)
    m, n, k = draw.size(129), draw.size(129), draw.size(520)
    a, b = draw.values((m, k), torch.int8), draw.values((n, k), torch.int8).T
    scale_a, scale_b = (torch.randn(draw.one_of(shape, (1,))) / 100 for shape in ((m, 1), (1, n)))
    bias = draw.maybe(draw.values([n], dtype))
    expected = (a.double() @ b.double()) * scale_a * scale_b + (0 if bias is None else bias)
    arguments = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    arguments |= {"out_dtype": dtype, "out": poisoned((m, n), dtype)}
    # A bias of up to 4 can cancel against a product that was rounded in fp32.
    return arguments, lambda r: assert_close(r.out, expected, scale=2**-10 * (bias is not None))


CALLS = {
    call.__name__: call for call in (linear, linear_silu_and_mul, matmul, gemm, cutlass_scaled_mm)
}
