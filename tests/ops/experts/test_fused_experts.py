"""Shapes, routings and options on float weights, and the calls that are refused."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.product.packed import GATES
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.experts import ROUTINGS, Layer, check, place, random_ids, run_and_check

FP32, FP16, BF16 = FLOATS
FP8 = torch.float8_e4m3fn

TOKENS = [1, 2, 4, 8, 16, 17, 64, 300]


@cases("dtype", FLOATS)
@cases(
    "size",  # tokens, width, inner, experts, top_k
    [
        smoke((5, 128, 64, 4, 2)),
        (1, 1, 1, 1, 1),
        (3, 7, 5, 3, 3),
        (33, 70, 33, 5, 2),
        (9, 130, 129, 2, 1),
        (3, 32, 16, 300, 40),
        (0, 16, 8, 2, 2),
        (4, 0, 8, 2, 2),
        (4, 16, 0, 2, 2),
        (4, 16, 8, 2, 0),
    ],
)
def test_shapes(target, size, dtype):
    run_and_check(target, Layer(*size, dtype, bias=None if size[0] % 2 else dtype).arguments())


@pytest.mark.one_width
@cases("tokens", TOKENS)
@cases(
    "size, dtype",  # width, inner, experts, top_k
    [((256, 128, 8, 2), BF16), ((192, 320, 6, 4), FP16), ((96, 160, 32, 8), BF16)],
)
def test_token_counts(target, tokens, size, dtype):
    run_and_check(target, Layer(tokens, *size, dtype).arguments())


@pytest.mark.one_width
@cases("routing", ROUTINGS)
@cases("tokens", [1, 7, 40, 300])
def test_routings(target, tokens, routing):
    run_and_check(target, Layer(tokens, 128, 128, 12, 3, bias=BF16, routing=routing).arguments())


@pytest.mark.cuda
@cases("routing", ["uniform", "half", "one"])
@cases("tokens", [1, 3, 16, 100, 2000])
@cases("size", [(2048, 768, 16, 8), (576, 2880, 4, 2), (512, 256, 128, 8)])
def test_large_layers(target, size, tokens, routing):
    if tokens > 100:  # The reference would take long.
        size = size[0] // 4, size[1] // 2, *size[2:]
    run_and_check(target, Layer(tokens, *size, routing=routing).arguments())


@pytest.mark.one_width
def test_many_tokens(target):
    run_and_check(target, Layer(2000, 64, 64, 4, 2, routing="half").arguments())


def test_the_most_experts(target):
    ids = torch.tensor([[4095, 0], [2048, 4095], [1023, 1024]])
    run_and_check(target, Layer(3, 8, 8, 4096).arguments(topk_ids=ids))


@pytest.mark.one_width
@cases("activation, parameters", GATES)
@cases("tokens, dtype", [(2, FP32), (2, BF16), (70, FP16)])
def test_activations(target, activation, parameters, tokens, dtype):
    call = Layer(tokens, 64, 96, dtype=dtype, bias=dtype).arguments()
    call["hidden_states"] *= 8  # Up to the limits.
    run_and_check(target, call | {"activation": activation, "activation_params": parameters})


@pytest.mark.one_width
@cases("tokens", [1, 16, 150])
@cases("dtype", [FP16, BF16])
@cases("w1_bias, w2_bias", [("float32", "float32"), ("float32", "same"), (None, "float32")])
def test_biases_in_either_dtype(target, w1_bias, w2_bias, dtype, tokens):
    call = Layer(tokens, dtype=dtype, bias=FP32).arguments()
    for name, kind in (("w1_bias", w1_bias), ("w2_bias", w2_bias)):
        call[name] = {None: None, "same": call[name].to(dtype), "float32": call[name]}[kind]
    run_and_check(target, call)


@cases("tokens", [1, 100])
def test_a_float32_bias_is_not_rounded(target, tokens):
    """Each bias cancels all but a little of its product: 1024 + 20 and 1024 + 1 are no bf16."""
    call = Layer(tokens, 64, 64, 1, 1).arguments(topk_weights=torch.ones(tokens, 1))
    call["hidden_states"][:], call["w1"][:], call["w2"][:] = 1, -16, -1 / 16
    call["w1_bias"] = torch.tensor([[1024.0 + 20] * 64 + [1024.0 + 1] * 64])
    call["w2_bias"] = torch.full((1, 64), 80 + 1 / 8)
    placed = place(target, call)
    target.run(ops.fused_experts, **placed)
    assert_close(placed["out"], torch.full((tokens, 64), 1 / 8))


@cases("layout", LAYOUTS[1:])
@cases("tokens", [2, 37])
def test_layouts(target, tokens, layout):
    call = Layer(tokens, 64, 32, bias=BF16).arguments(expert_map=torch.tensor([3, 2, -1, 0]))
    run_and_check(target, call, layout)


@cases("tokens", [2, 37])
def test_weights_stored_transposed(target, tokens):
    call = Layer(tokens, 64, 48, bias=BF16).arguments(activation="swigluoai")
    placed = place(target, call)
    placed |= {name: target.input(call[name].mT).mT for name in ("w1", "w2")}
    target.run(ops.fused_experts, **placed)
    check(placed["out"], call)


@cases("dtype", [torch.int32, torch.uint32, torch.int64])
def test_id_dtypes(target, dtype):
    call = Layer(9, routing="sparse").arguments()
    ids = call["topk_ids"].long() if dtype == torch.int64 else call["topk_ids"].view(dtype)
    placed = place(target, call | {"topk_ids": ids})
    target.run(ops.fused_experts, **placed)
    check(placed["out"], call)


@pytest.mark.one_width
@cases("tokens", [1, 5, 90])
def test_the_shards_of_expert_parallelism_add_up(target, tokens):
    call = Layer(tokens, experts=6, top_k=3, dtype=FP32, bias=FP32).arguments()
    total = torch.zeros(tokens, 128)
    for mine in ([0, 1], [5, 2, 3], [4]):
        expert_map = torch.full((6,), -1, dtype=torch.int32)
        expert_map[mine] = torch.arange(len(mine), dtype=torch.int32)
        shard = {name: call[name][mine] for name in ("w1", "w2", "w1_bias", "w2_bias")}
        placed = place(target, call | shard | {"expert_map": expert_map})
        target.run(ops.fused_experts, **placed)
        total += placed["out"].cpu()
    check(total, call)


@cases("dtype", FLOATS)
@cases("copies", [1, 50])
def test_a_slot_that_was_not_written_is_not_read(target, copies, dtype):
    """Global expert `e` gives `e + 1`. The call before leaves NaN in the scratch memory."""
    call = Layer(2 * copies, experts=2, dtype=dtype).arguments()
    poison = place(target, call | {"w1": call["w1"] * math.nan})
    target.run(ops.fused_experts, **poison)
    call["w2"][:] = 0
    call["w2_bias"] = torch.tensor([[1.0], [3.0]]).repeat(1, 128)
    call["topk_ids"] = torch.tensor([[0, -1], [1, 2]]).repeat(copies, 1)
    call["topk_weights"] = torch.tensor([[0.5, math.nan], [math.inf, 0.5]]).repeat(copies, 1)
    placed = place(target, call | {"expert_map": torch.tensor([0, -1, 1])})
    target.run(ops.fused_experts, **placed)
    assert_close(placed["out"], torch.tensor([[0.5], [1.5]]).repeat(copies, 128))


@cases("tokens", [1, 16, 100])
def test_what_no_token_chose_is_not_read(target, tokens):
    ids = 2 * random_ids("uniform", tokens, 3, 2)
    call = Layer(tokens, inner=72, experts=6, bias=BF16).arguments(topk_ids=ids)
    for name in ("w1", "w2", "w1_bias", "w2_bias"):
        call[name][1::2] = math.nan
    run_and_check(target, call)


@cases("tokens", [3, 100])
def test_nan_stays_in_its_token(target, tokens):
    call = Layer(tokens).arguments()
    call["hidden_states"][1, 5] = math.nan
    run_and_check(target, call)


def test_the_sum_follows_the_order_of_the_places(target):
    call = Layer(2, experts=3, top_k=3, dtype=FP32).arguments(topk_weights=torch.ones(2, 3))
    call["w2"][:] = 0
    call["w2_bias"] = torch.tensor([[2.0**30], [1.0], [-(2.0**30)]]).repeat(1, 128)
    placed = place(target, call | {"topk_ids": torch.tensor([[0, 2, 1], [1, 2, 0]])})
    target.run(ops.fused_experts, **placed)
    assert_close(placed["out"], torch.tensor([[1.0], [0.0]]).repeat(1, 128))


@cases("tokens", [1, 4, 16, 100])
def test_out_may_be_the_input_and_bits_repeat(target, tokens):
    call = Layer(tokens, 256, 64, top_k=3).arguments()
    placed, both = place(target, call), target.inout(call["hidden_states"])
    target.run(ops.fused_experts, **placed)
    target.run(ops.fused_experts, **placed | {"hidden_states": both, "out": both})
    check(both, call)
    assert_same_bits(both, placed["out"])


@pytest.mark.one_width
@cases("slots", [2**16, 2**16 + 64, 2**17 + 64])
def test_more_tokens_than_a_chunk(target, slots):
    call = Layer(slots // 64, 16, 8, 64, 64, routing="sparse").arguments()
    placed, both = place(target, call), target.inout(call["hidden_states"])
    target.run(ops.fused_experts, **placed | {"hidden_states": both, "out": both})
    check(both, call)


@pytest.mark.one_width
@cases("kind", ["", "e4m3_block_block", "int4_g32_f16_zp_perm"])
def test_a_short_workspace_makes_short_chunks(target, kind):
    """It has the stated bound for 256 slots, and room to align them."""
    call = Layer(300, 128, 64, 8, w1=kind, routing="half").arguments(activation="gelu")
    placed = place(target, call)
    workspace = target.output([256 * (3 * (128 + 64) * 2 + 64) + 8192], torch.uint8)
    target.run(ops.fused_experts, **placed, workspace=workspace)
    check(placed["out"], call)


@pytest.mark.cuda
@cases("kind", ["", "e4m3_block_block", "int4_g128_bf16"])
@cases("tokens", [1, 16, 300])
def test_a_graph_follows_the_routing(target, tokens, kind):
    call = Layer(tokens, 256, 128, 8, w1=kind).arguments()
    placed = place(target, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.fused_experts(**placed)
    for routing in ROUTINGS:
        call["topk_ids"] = random_ids(routing, tokens, 8, 2)
        placed["topk_ids"].copy_(call["topk_ids"])
        graph.replay()
        check(placed["out"], call)


@cases("tokens", [1, 40])
@cases(
    "bad_id, expert_map, pattern",
    [
        (4, None, r"topk_ids holds 4.*\[0, 4\)"),
        (2**40, None, f"topk_ids holds {2**40}"),
        (2**32, [0, 1, 2, 3, -1], rf"topk_ids holds {2**32}.*\[0, 5\)"),
        (4, [0, 1, 2, 3, 4], r"expert_map holds 4.*\[0, 4\)"),
    ],
)
def test_bad_ids(target, bad_id, expert_map, pattern, tokens):
    call = Layer(tokens).arguments(expert_map=expert_map and torch.tensor(expert_map))
    call["topk_ids"] = call["topk_ids"].long()
    call["topk_ids"][-1, -1] = bad_id
    target.reports_bad_index(pattern, ops.fused_experts, **place(target, call))


def test_any_negative_id_adds_nothing(target):
    ids, expert_map = torch.tensor([[-2, 1], [-(2**40), -(2**63)], [2, 0]]), [0, 1, -(2**32), 9]
    run_and_check(target, Layer(3).arguments(topk_ids=ids, expert_map=torch.tensor(expert_map)))


def fp8_ones(*shape):
    return torch.ones(shape).to(FP8)


@cases(
    "changes, pattern",
    [
        ({"hidden_states": torch.ones(1, 3, 8)}, r"fused_experts: hidden_states .*\[1, 3, 8\]"),
        ({"hidden_states": torch.ones(3, 8).double()}, "hidden_states .*float64"),
        ({"out": torch.ones(3, 7)}, r"out .*\[3, 8\].*\[3, 7\]"),
        ({"out": torch.ones(3, 8).half()}, "out .*float16"),
        ({"w1": torch.ones(12, 8)}, r"w1 .*\[12, 8\]"),
        ({"w1": torch.ones(0, 12, 8)}, r"w1 must have 1 to 4096 experts.*\[0, 12, 8\]"),
        ({"w1": torch.ones(4, 11, 8)}, r"w1 must have an even .*\[4, 11, 8\]"),
        ({"w1": torch.ones(4, 12, 9)}, r"w1 .*\[4, 12, 8\].*\[4, 12, 9\]"),
        ({"w1": torch.ones(4, 12, 8).half()}, "w1 .*float32.*float16"),
        ({"w2": torch.ones(4, 6, 8)}, r"w2 .*\[4, 8, 6\].*\[4, 6, 8\]"),
        ({"w2": torch.ones(3, 8, 6)}, r"w2 .*\[4, 8, 6\].*\[3, 8, 6\]"),
        ({"w2": torch.ones(4, 8, 6).byte()}, "w2 .*w2_format.*uint8"),
        ({"w2_format": "fp8"}, "w2 .*uint8.*float32"),
        (
            {"w2": torch.ones(4, 8, 6).byte(), "w2_format": "fp8"},
            r"w2 must have rows .*\[4, 8, 6\]",
        ),
        ({"w2": torch.ones(4, 8, 6).byte(), "w2_format": "q4_x"}, 'w2_format: .*"q4_x"'),
        ({"w2": torch.ones(4, 8, 6).byte(), "w2_format": "q4_0"}, "w2_format: .*k = 6"),
        ({"topk_ids": torch.ones(3, 2)}, "topk_ids .*float32"),
        ({"topk_ids": torch.ones(2, 2).int()}, r"topk_ids .*\[3, 2\].*\[2, 2\]"),
        ({"topk_ids": torch.ones(3, 4097).int()}, r"topk_ids .*4096.*\[3, 4097\]"),
        ({"topk_weights": torch.ones(3, 2).half()}, "topk_weights .*float16"),
        ({"topk_weights": torch.ones(3, 1)}, r"topk_weights .*\[3, 2\].*\[3, 1\]"),
        ({"expert_map": torch.ones(4)}, "expert_map .*float32"),
        ({"expert_map": torch.ones(2, 2).int()}, r"expert_map .*\[2, 2\]"),
        ({"w1_bias": torch.ones(4, 6)}, r"w1_bias .*\[4, 12\].*\[4, 6\]"),
        ({"w2_bias": torch.ones(4, 8).half()}, "w2_bias .*float16"),
        ({"w1_scale": torch.ones(4, 1, 1)}, "w1_scale must be None"),
        ({"w2": fp8_ones(4, 8, 6)}, "w2_scale must be given"),
        ({"w2": fp8_ones(4, 8, 6), "w2_scale": torch.ones(4)}, r"w2_scale .*\[4, 1 or 8 .*\[4\]"),
        ({"w2": fp8_ones(4, 8, 6), "w2_scale": torch.ones(4, 1, 6)}, r"w2_scale .*\[4, 1, 6\]"),
        ({"w2": fp8_ones(4, 8, 6), "w2_scale": torch.ones(4, 1, 1).half()}, "w2_scale .*float16"),
        ({"activation": "relu2"}, 'activation .*"relu2"'),
        ({"activation": "silu_clamp"}, "activation_params"),
    ],
)
def test_bad_arguments(target, changes, pattern):
    placed = place(target, Layer(3, 8, 6, dtype=FP32).arguments())
    placed |= {name: target.inout(x) if torch.is_tensor(x) else x for name, x in changes.items()}
    target.refuses(ValueError, pattern, ops.fused_experts, **placed)
