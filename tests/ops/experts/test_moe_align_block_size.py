import torch

from infini import ops
from infini.ops._records.experts.moe import assert_aligned
from tests.support import LAYOUTS, cases, smoke

# Shape of the ids, experts, block size, layout. A GPU block takes 512 positions at a time, and
# counts up to 2048 by itself.
CASES = [
    smoke((7, 2), 8, 4, "contiguous"),
    *(((9, 3), 5, 3, layout) for layout in LAYOUTS),
    *(((size, 1), 60, 16, "contiguous") for size in (1, 511, 512, 513, 2048, 2049)),
    ((5000, 8), 513, 64, "contiguous"),
    ((700, 2), 1, 1, "contiguous"),
    ((50, 4), 4096, 128, "contiguous"),
    ((3000, 4), 4096, 2, "contiguous"),
    ((0, 2), 4, 8, "contiguous"),
    ((3, 0), 4, 8, "contiguous"),
]


def outputs(target, size, experts, block_size, layout="contiguous", dtype=torch.int32):
    """As long as vLLM makes them."""
    room = size + experts * (block_size - 1)
    return [target.output([n], dtype, layout) for n in (room, -(-room // block_size), 1)]


@cases("dtype, mapped", [(torch.int32, False), (torch.int64, True)])
@cases("shape, experts, block_size, layout", CASES)
def test_moe_align_block_size(target, shape, experts, block_size, layout, dtype, mapped):
    ids = torch.randint(-1, experts, shape, dtype=dtype)
    expert_map = torch.randint(-1, experts, [experts], dtype=dtype)
    inputs = target.input(ids, layout), target.input(expert_map, layout) if mapped else None
    actual = outputs(target, ids.numel(), experts, block_size, layout, dtype)
    target.run(ops.moe_align_block_size, *inputs, experts, block_size, *actual)
    final_ids = expert_map[ids].where(ids >= 0, -1) if mapped else ids
    assert_aligned(actual, final_ids.flatten().tolist(), block_size)


@cases("shape, experts, block_size, layout", CASES[:8])
def test_absent_experts_may_keep_their_blocks(target, shape, experts, block_size, layout):
    ids, expert_map = torch.randint(-1, experts, shape), torch.randint(-2, experts, [experts])
    inputs = target.input(ids, layout), target.input(expert_map, layout)
    actual = outputs(target, ids.numel(), experts, block_size, layout)
    target.run(ops.moe_align_block_size, *inputs, experts, block_size, *actual, False)
    assert_aligned(actual, ids.flatten().tolist(), block_size, expert_map.tolist())


def test_uint32_padding_is_dropped_and_outputs_need_room_only_for_the_ids_given(target):
    ids = target.input(torch.tensor([[7, -1, 2]], dtype=torch.int32).view(torch.uint32))
    actual = [target.output([size], torch.int32) for size in (12, 3, 1)]
    target.run(ops.moe_align_block_size, ids, None, 64, 4, *actual)
    assert_aligned(actual, [7, -1, 2], 4)


@cases(
    "ids, expert_map, pattern",
    [([[0, 2]], None, "topk_ids holds 2"), ([[0, 1]], [0, 2**33], f"expert_map holds {2**33}")],
)
@cases("ignores_invalid", [True, False])
def test_an_expert_out_of_range_is_reported(target, ids, expert_map, pattern, ignores_invalid):
    inputs = target.input(ids), expert_map and target.input(expert_map)
    arguments = *inputs, 2, 4, *outputs(target, 2, 2, 4), ignores_invalid
    target.reports_bad_index(pattern, ops.moe_align_block_size, *arguments)


@cases(
    "experts, block_size, sizes, pattern",
    [
        (0, 4, (12, 3, 1), r"num_experts must be in \[1, 4096\], got 0"),
        (2, 0, (12, 3, 1), "block_size must be in .* got 0"),
        (2, 2**30, (12, 3, 1), "topk_ids must pad to at most"),
        (2, 4, (11, 3, 1), r"sorted_token_ids must have shape \[12\] or longer.* got \[11\]"),
        (2, 4, (12, 2, 1), r"experts_ids must have shape \[3\] or longer.* got \[2\]"),
        (2, 4, (12, 3, 0), r"num_tokens_post_pad must have shape \[1\], got \[0\]"),
    ],
)
def test_errors(target, experts, block_size, sizes, pattern):
    ids = target.input(torch.zeros(3, 2, dtype=torch.int32))
    arguments = ids, None, experts, block_size, *(target.output([n], torch.int32) for n in sizes)
    target.refuses(ValueError, pattern, ops.moe_align_block_size, *arguments)
