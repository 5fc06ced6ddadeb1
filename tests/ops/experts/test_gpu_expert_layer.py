"""How a GPU sorts an expert layer's slots, or does without, and the memory that it takes."""

import pytest
import torch

from infini import ops
from infini.ops._records.product.checkpoints import FORMATS, k_multiple
from infini.ops._records.product.packed import GATES
from tests.support import assert_same_bits, cases, smoke
from tests.support.experts import Layer, check, place, run_and_check

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCKS = "e4m3_block_block"


def ran(kernels, name):
    return any(kernel.endswith(f"/{name}") for kernel in kernels)


@cases("kind", ["", BLOCKS])
@cases("routing", ["uniform", "repeated", "sparse", "none"])
@cases(
    "tokens, experts, top_k, is_sorted",
    [
        smoke(1, 4, 3, False),
        (2, 4, 3, True),
        (4, 64, 2, False),
        (5, 64, 2, True),
        (1, 260, 256, False),
        (1, 260, 257, True),
    ],
)
def test_hopper_does_not_sort_few_slots(target, tokens, experts, top_k, is_sorted, routing, kind):
    layer = Layer(tokens, 144, 48, experts, top_k, w1=kind, bias=FP32, routing=routing)
    kernels = run_and_check(target, layer.arguments())
    assert ran(kernels, "UnsortedExpertLayer") == (target.level == "sm90" and not is_sorted)


def run_on_packed_slots(target, call, *, is_taken=True):
    kernels = run_and_check(target, call)
    assert ran(kernels, "PackedSlotsExpertLayer") == (target.level == "sm90" and is_taken)


@cases("format", [format for format in FORMATS if not format.endswith("_perm")])
@cases("dtype", [FP16, BF16])
def test_one_token_in_every_packed_format(target, format, dtype):
    width, inner = (1280, 256) if k_multiple(format) > 32 else (1184, 416)
    run_and_check(target, Layer(1, width, inner, 3, dtype=dtype, w1=format).arguments())


@cases("routing", ["uniform", "repeated", "sparse", "none"])
@cases(
    "size, is_taken",  # tokens, width, inner, experts, top_k
    [
        smoke((1, 640, 384, 10, 9), True),
        ((1, 8, 16, 2, 1), True),
        ((1, 136, 48, 40, 32), True),
        ((1, 136, 48, 40, 33), False),
        ((16, 136, 48, 272, 2), True),
        ((17, 136, 48, 272, 2), False),
        ((2, 136, 48, 4, 2), False),
        ((1, 136, 40, 4, 2), False),
        ((1, 904, 1440, 8, 8), True),  # So many blocks that each gets fewer warps.
        ((1, 648, 2816, 8, 8), True),
        ((1, 24, 2816, 8, 8), True),
        ((1, 24, 2832, 8, 8), False),
    ],
)
def test_few_slots_of_packed_weights(target, size, is_taken, routing):
    layer = Layer(*size, w1="fp8", bias=FP32, routing=routing)
    run_on_packed_slots(target, layer.arguments(), is_taken=is_taken)


@cases("activation, parameters", GATES)
def test_few_slots_with_any_gate_and_a_map(target, activation, parameters):
    call = Layer(1, 192, 96, 4, 3, FP16, w1="mxfp4", w2="fp8", bias=FP16).arguments(
        activation=activation, activation_params=parameters, expert_map=torch.tensor([3, -1, 0, 1])
    )
    run_on_packed_slots(target, call)


@cases("slots, is_taken", [(8, True), (11, False)])  # Of 6 MiB each.
def test_few_slots_of_more_weights_than_are_prefetched(target, slots, is_taken):
    choices = {"topk_ids": torch.zeros(1, slots).int(), "topk_weights": torch.rand(1, slots)}
    call = Layer(1, 4096, 512, 1, 1, w1="fp8").arguments(**choices)
    run_on_packed_slots(target, call, is_taken=is_taken)


@cases("layout", ["padded", "strided", "transposed"])
@cases("kind", ["", BLOCKS, "fp8"])
def test_one_token_in_any_layout(target, kind, layout):
    call = Layer(1, 256, 144, dtype=FP16, w1=kind, bias=FP16).arguments(activation="swigluoai")
    placed = place(target, call)
    placed |= {name: target.input(call[name], layout) for name in ("hidden_states", "topk_ids")}
    target.run(ops.fused_experts, **placed)
    check(placed["out"], call)


@cases("dtype", [FP16, BF16])
@cases("slots", [130, 134, 2048, 2050])  # Around a slot for each block, and a table of counts.
def test_the_sort_quantizes_the_tokens(target, slots, dtype):
    layer = Layer(slots // 2, 384, 32, dtype=dtype, w1=BLOCKS, routing="falling")
    run_and_check(target, layer.arguments())


def test_a_workspace_too_short_for_any_chunk_is_refused(target):
    placed = place(target, Layer(1100, 256, 128).arguments())
    before, workspace = placed["out"].clone(), torch.empty(500 << 10, device=target.device).byte()
    with pytest.raises(ops.ArgumentError, match=r"workspace must have at least \d+ bytes"):
        ops.fused_experts(**placed, workspace=workspace)
    assert_same_bits(placed["out"], before)


@cases("kind", ["", BLOCKS, "fp8"])
@cases("tokens", [1, 16])
def test_the_ids_may_come_from_the_kernel_just_before(target, tokens, kind):
    """Launches overlap, so a product that trusted what it read early would use the old ones."""
    calls = [Layer(tokens, 512, 256, 16, 4, w1=kind).arguments()]
    calls += [calls[0] | {"topk_ids": (calls[0]["topk_ids"] + i) % 16} for i in (5, 11)]
    placed = place(target, calls[0])
    ids = [call["topk_ids"].to(target.device) for call in calls]
    outs = [torch.empty_like(placed["out"]) for _ in calls]
    placed["topk_ids"] = torch.empty_like(ids[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for own_ids, out in zip(ids, outs, strict=True):
            ops.copy(own_ids, False, placed["topk_ids"])
            ops.fused_experts(**placed | {"out": out})
    graph.replay()
    for call, out in zip(calls, outs, strict=True):
        check(out, call)
