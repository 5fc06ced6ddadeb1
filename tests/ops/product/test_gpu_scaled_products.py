"""Which GPU kernel serves a product of 8-bit factors, and the ways in which it divides its work.

The factors are small integers and the scales powers of two, so every sum is exact in any order.
"""

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.product.reference import row_groups, scaled
from tests.support import LAYOUTS, assert_same_bits, cases
from tests.support.products import FP8_SCALES, scale_shapes
from tests.support.sanitizer import repeats

pytestmark = pytest.mark.cuda

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def integers(shape, dtype, device="cpu"):
    return torch.randint(-3, 4, shape, dtype=torch.int8, device=device).to(dtype)


def powers_of_two(shape, device="cpu"):
    return torch.tensor([0.25, 0.5, 1, 2], device=device)[torch.randint(4, shape)]


def operands(kind, m, n, k, dtype=BF16, device="cpu", experts=()):
    """`a`, the weight, their scales and a bias. `kind` is "int8" or one of `FP8_SCALES`."""
    factor_dtype, scales = (torch.int8, "line") if kind == "int8" else (FP8, kind)
    a, weight = (integers(shape, factor_dtype, device) for shape in ((m, k), (*experts, n, k)))
    shape_a, shape_b = scale_shapes(scales, m, n, k)
    scale_a, scale_b = powers_of_two(shape_a, device), powers_of_two((*experts, *shape_b), device)
    return a, weight, scale_a, scale_b, integers((*experts, n), dtype, device)


def exact(a, weight, scale_a, scale_b, bias, dtype):
    product = scaled(a, scale_a) @ scaled(weight.T, scale_b)
    return (product if bias is None else product + bias).to(dtype)


def name_of(kernels):
    (kernel,) = kernels
    return kernel.partition("/")[2].removesuffix("Product")


def check(target, kind, size, dtype=BF16, has_bias=True, layout="contiguous"):
    """Gives the kernel's name. `layout` is that of all but the factors, which TMA can read."""
    a, weight, *rest = operands(kind, *size, dtype)
    rest[2] = rest[2] if has_bias else None
    placed = [None if x is None else target.input(x, layout) for x in rest]
    factors = target.input(a, "padded"), target.input(weight, "padded").T
    out = target.output(size[:2], dtype, layout)
    kernels = target.run(ops.cutlass_scaled_mm, *factors, *placed, dtype, out)
    assert_same_bits(out, exact(a, weight, *rest, dtype))
    return name_of(kernels)


@cases(
    "kind, m, k, sm80, sm90",
    [
        ("int8", 1, 128, "CublasLtInt8", "StreamingInt8"),
        ("int8", 64, 144, "CublasLtInt8", "StreamingInt8"),
        ("int8", 64, 112, "CublasLtInt8", "TallInt8"),
        ("int8", 65, 128, "CublasLtInt8", "TallInt8"),
        ("tensor", 1, 128, "CublasLtFp8", "StreamingFp8"),
        ("tensor", 65, 128, "CublasLtFp8", "CublasLtScaled"),
        ("mixed", 64, 112, "CublasLtFp8", "TallFp8"),
        ("mixed", 64, 144, "CublasLtFp8", "StreamingFp8"),
        ("mixed", 65, 144, "CublasLtFp8", "TallFp8"),
        ("line", 64, 144, "CublasLtFp8", "StreamingFp8"),
        ("line", 1023, 144, "CublasLtFp8", "TallFp8"),
        ("line", 65, 136, "Tiled", "Tiled"),
        ("block", 64, 256, "Tiled", "StreamingFp8"),
        ("block", 65, 256, "Tiled", "TallFp8"),
        ("fine", 64, 256, "Tiled", "StreamingFp8"),
        ("fine", 65, 256, "Tiled", "TallFp8"),
    ],
)
def test_the_kernel_that_runs(target, kind, m, k, sm80, sm90):
    if kind != "int8" and torch.cuda.get_device_capability() < (8, 9):
        sm80 = "Tiled"
    portable = "TiledInt8" if kind == "int8" else "Tiled"
    expected = {"portable": portable, "sm80": sm80, "sm90": sm90}[target.level]
    assert check(target, kind, (m, 144, k)) == expected


def kernel_for(kind, m):
    """On Hopper. Which scales cuBLASLt takes depends on its version, and on their strides."""
    if m <= 64:
        return "Streaming"
    is_library_faster = kind == "tensor" or (kind == "line" and m >= 1024)
    return ("CublasLtScaled", "Tall") if is_library_faster else "Tall"


def confirm(target, kernel, expected):
    assert target.level != "sm90" or kernel.startswith(expected)


@cases("kind", ["int8", "block"])
@cases(
    "size",
    [
        *((m, 136, 656) for m in (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64)),
        *((m, 136, 400) for m in (65, 79, 80, 81, 127, 128, 129, 191, 192, 193, 255, 256, 257)),
        *((m, n, 272) for m in (3, 70) for n in (1, 31, 32, 33, 127, 128, 129, 255, 256, 257)),
        *(
            (m, 40, k)
            for m in (3, 40, 70)
            for k in (240, 256, 496, 512, 528, 2032, 2048, 3088, 6160)
        ),
    ],
)
def test_around_the_tile_sizes(target, size, kind):
    kernel = check(target, kind, size, has_bias=sum(size) % 2 == 0)
    confirm(target, kernel, kernel_for(kind, size[0]))


@cases("kind", ["int8", *FP8_SCALES])
@cases("layout", LAYOUTS)
@cases("m", [35, 150])
def test_scales_bias_and_out_of_any_strides(target, m, layout, kind):
    kernel = check(target, kind, (m, 264, 400), FP16, layout=layout)
    has_dense_rows = layout not in ("strided", "transposed")
    confirm(target, kernel, kernel_for(kind, m) if has_dense_rows else "Tall")


@cases("m", [1024, 1025])
def test_line_scales_of_many_rows(target, m):
    confirm(target, check(target, "line", (m, 144, 144)), kernel_for("line", m))


# Each width of tile and shape of cluster, from one tile for each block to many.
@pytest.mark.slow
@cases("kind", ["int8", "line", "block", "deep", "fine"])
@cases(
    "n, k",
    [
        (208, 6224),
        (900, 4864),
        (2112, 7168),
        (2880, 2880),
        (4104, 1040),
        (6136, 528),
        (8450, 704),
        (10200, 656),
        (12016, 464),
        (14344, 1296),
        (28700, 272),
    ],
)
@cases("m", [1, 16, 24, 64, 100, 256, 300, 520, 2200])
def test_every_division_of_the_work(m, n, k, kind):
    a, weight, *rest = operands(kind, m, n, k, device="cuda")
    out = torch.full((m, n), torch.nan, dtype=BF16, device="cuda")
    kernels = _core.kernels_run_by(lambda: ops.cutlass_scaled_mm(a, weight.T, *rest, BF16, out))
    assert torch.equal(out, exact(a, weight, *rest, BF16))
    if _core.active_level("cuda", 0) == "sm90":
        assert name_of(kernels).startswith(kernel_for(kind, m))


@cases("kind", ["line", "block", "fine"])
@cases(
    "m, n, sizes",
    [
        (3, 40, [0, 1, 0, 2]),
        (200, 264, [15, 16, 17, 31, 32, 33]),
        (700, 130, [63, 64, 65, 0, 127, 128, 129]),
        (300, 72, [0, 0]),
        (1500, 1200, [257, 3, 0, 640, 90, 1, 300]),
        (900, 520, [7] * 120),
    ],
)
def test_ragged_groups(target, m, n, sizes, kind):
    a, weights, scale_a, scale_b, bias = operands(kind, m, n, 400, experts=(len(sizes),))
    offs, expected = torch.tensor(sizes).cumsum(0), torch.zeros(m, n, dtype=BF16)
    for expert, rows in row_groups(offs):
        own = a[rows], weights[expert], scale_a[rows], scale_b[expert], bias[expert]
        expected[rows] = exact(*own, BF16)
    # What no group uses must not reach the result.
    a[offs[-1] :], scale_a[offs[-1] :] = torch.nan, torch.nan
    rest, out = map(target.input, (offs, bias, scale_a, scale_b)), target.output((m, n), BF16)
    kernels = target.run(ops.grouped_mm, target.input(a), target.input(weights).mT, *rest, out)
    assert_same_bits(out, expected)
    confirm(target, name_of(kernels), "TallFp8" if kind == "fine" or n % 8 else "RaggedFp8")


@cases("kind", ["int8", "block"])
@cases("m", [1, 64, 200])
def test_every_operand_may_come_from_the_kernel_just_before(m, kind):
    """Launches overlap, so a product that read its scales early would see the old ones."""
    a, weight, scale_a, scale_b, bias = operands(kind, m, 1024, 1024, device="cuda")
    outs = torch.full((3 * repeats(3), m, 1024), torch.nan, dtype=BF16, device="cuda")
    changing = [scale_a, scale_b, bias] * repeats(3)
    expected, copies = [], [x.cpu() for x in changing[:3]]
    for i in range(len(outs)):
        copies[i % 3] *= 2
        expected.append(exact(a.cpu(), weight.cpu(), *copies, BF16))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for operand, out in zip(changing, outs, strict=True):
            ops.add(operand, operand, operand)
            ops.cutlass_scaled_mm(a, weight.T, scale_a, scale_b, bias, BF16, out)
    graph.replay()
    assert_same_bits(outs, torch.stack(expected))
