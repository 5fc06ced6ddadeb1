import math

import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke


@cases(
    "dtype, index_dtype", list(zip(FLOATS, [torch.int64, torch.int32, torch.int64], strict=True))
)
@cases(
    "shape, width, layout",
    [
        smoke((7,), 576, "contiguous"),
        *(((3, 5), 40, layout) for layout in LAYOUTS),
        ((), 8, "contiguous"),
        ((2, 1, 3, 2), 1, "contiguous"),
        ((700,), 129, "contiguous"),
        ((0, 3), 8, "contiguous"),
        ((3,), 0, "contiguous"),
    ],
)
def test_embedding(target, shape, width, layout, dtype, index_dtype):
    weight, indices = torch.randn(50, width).to(dtype), torch.randint(50, shape, dtype=index_dtype)
    out = target.output((*shape, width), dtype, layout)
    target.run(ops.embedding, target.input(weight, layout), target.input(indices, layout), out)
    assert_same_bits(out, weight[indices])


def test_every_form(target):
    weight, ids = target.input(torch.randn(4, 8)), target.input([3, 0, 3])
    for arguments, keywords in [
        ((ids, weight), {}),
        ((weight, ids, 3, True, True), {}),
        ((ids, weight, -4, False, False), {}),
        ((ids, weight, None, None, 2.0, False, False), {}),
        ((), {"weight": weight, "indices": ids}),
        ((), {"input": ids, "weight": weight, "padding_idx": 0}),
    ]:
        out = target.output((3, 8), torch.float32)
        target.run(ops.embedding, *arguments, **keywords, out=out)
        assert_same_bits(out, weight[ids])


@cases(
    "norm_type, max_norm, dtype, layout",
    [
        smoke(2.0, 12.0, torch.float32, "contiguous"),
        (2.0, 12.0, torch.bfloat16, "transposed"),
        (1.0, 150.0, torch.float16, "odd"),
        (3.5, 5.0, torch.float32, "contiguous"),
        (0.0, 100.0, torch.float32, "contiguous"),
        (math.inf, 2.5, torch.float32, "contiguous"),
        (-math.inf, 1e-3, torch.float32, "contiguous"),
    ],
)
def test_max_norm_scales_each_named_row_once(target, norm_type, max_norm, dtype, layout):
    values = (torch.randn(9, 200) * torch.linspace(0.2, 2, 9)[:, None]).to(dtype)
    ids = torch.tensor([[8, 0, 8, 6], [1, 6, 6, 8]])
    expected = values.double()
    for row in ids.unique():
        norm = torch.linalg.vector_norm(expected[row], norm_type)
        if norm > max_norm:
            expected[row] *= max_norm / (norm + 1e-7)
    assert not torch.equal(expected, values.double())
    weight, out = target.inout(values, layout), target.output((2, 4, 200), dtype)
    target.run(ops.embedding, target.input(ids), weight, 0, max_norm, norm_type, False, False, out)
    assert_close(weight, expected)
    assert_same_bits(out, weight.cpu()[ids])


@cases("bad", [4, -1, 2**32 + 1])
@cases("max_norm", [None, 9.0])
def test_an_index_out_of_range(target, bad, max_norm):
    weight, out = target.inout(torch.ones(4, 8)), target.output((2, 8), torch.float32)
    arguments = target.input([1, bad]), weight, None, max_norm, 2.0, False, False, out
    target.reports_bad_index(rf"indices holds {bad},.*\[0, 4\)", ops.embedding, *arguments)
    if target.device != "cpu":
        assert out.tolist() == [[1] * 8, [0] * 8]


def test_offsets_beyond_32_bits(target):
    memory = torch.empty(4 * 2**30 + 8, dtype=torch.float16, device=target.device)
    weight = memory.as_strided((5, 8), (2**30, 1)).copy_(torch.arange(5)[:, None])
    out = target.output((2, 8), torch.float16)
    target.run(ops.embedding, weight, target.input(torch.tensor([4, 2], dtype=torch.int32)), out)
    assert out.tolist() == [[4] * 8, [2] * 8]


@cases(
    "change, error, pattern",
    [
        ({"weight": torch.ones(4)}, ValueError, "weight must have rank 2"),
        ({"indices": torch.ones(2)}, TypeError, "indices must have dtype.*got float32"),
        ({"out": torch.ones(2, 7)}, ValueError, r"out must have shape \[2, 8\].*got \[2, 7\]"),
        ({"out": torch.ones(2, 8).half()}, TypeError, "out must have dtype float32.*float16"),
        ({"padding_idx": 4}, ValueError, r"padding_idx must be in \[-4, 4\).*got 4"),
        ({"padding_idx": -5}, ValueError, r"padding_idx must be in \[-4, 4\).*got -5"),
    ],
)
def test_errors(target, change, error, pattern):
    arguments = {"weight": torch.ones(4, 8), "indices": torch.arange(2), "out": torch.zeros(2, 8)}
    arguments = {
        name: target.inout(x) if torch.is_tensor(x) else x
        for name, x in (arguments | change).items()
    }
    target.refuses(error, f"embedding: {pattern}", ops.embedding, **arguments)
