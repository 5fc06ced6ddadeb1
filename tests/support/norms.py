"""What the tests of the gated and the centered norm share."""

import torch

from tests.support import FLOATS, LAYOUTS, assert_same_bits, smoke

# Shape, layout and dtype.
FORM_CASES = [
    smoke((4, 768), "contiguous", torch.bfloat16),
    *(((3, 5, 72), layout, torch.float16) for layout in LAYOUTS),
    # Rows within a warp and in several, in vectors and in single elements.
    *(((3, width), "contiguous", dtype) for width in (1, 65, 80, 128, 2880) for dtype in FLOATS),
    *(((5, width), "contiguous", torch.bfloat16) for width in (7, 8, 9, 512, 520, 1032)),
    # Around what a GPU block holds in registers: 2048 vectors, or 6144 elements if unaligned.
    *(((2, width), "contiguous", torch.float32) for width in (6143, 6145, 8192, 8196)),
    *(((2, width), "contiguous", torch.bfloat16) for width in (16384, 16392)),
    ((531, 776), "contiguous", torch.bfloat16),  # Rows share a block.
    ((40,), "strided", torch.float32),
    ((0, 16), "contiguous", torch.float32),
    ((4, 0), "contiguous", torch.float32),
]


def assert_rows_are_independent(target, width, run):
    """`run(rows, out)` gives the same bits for a batch and for its parts."""
    sizes = [1, 2, 297]
    x = (torch.randn(sum(sizes), width) + 1).to(target.device)
    whole, chunked = torch.empty_like(x), torch.empty_like(x)
    run(x, whole)
    for rows, out in zip(x.split(sizes), chunked.split(sizes), strict=True):
        run(rows, out)
    assert_same_bits(chunked, whole)
