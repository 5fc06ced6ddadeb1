import inspect
import math

import pytest
import torch

from infini import ops
from tests.support import FLOATS, LAYOUTS, assert_close, assert_same_bits, cases, smoke
from tests.support.recurrent import delta_call, ints, place, run_and_verify

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check(target, call, placed=None):
    return run_and_verify(target, "gated_delta_rule", call, placed)


@cases("dtype, state_dtype", [(FP32, FP32), (FP16, FP32), (FP16, FP16), (BF16, FP32), (BF16, BF16)])
@cases(
    "lengths, heads, dims", [smoke((1, 1, 1), (1, 2), (128, 128)), ((3, 0, 14), (2, 2), (21, 9))]
)
def test_dtypes(target, lengths, heads, dims, dtype, state_dtype):
    check(target, delta_call(lengths, heads, dims, dtype, state_dtype, spare_rows=2))


# The CPU takes blocks of 12 tokens and tiles of 8 to 32 rows. A GPU lane holds 8 columns.
@cases(
    "lengths, heads, dims",
    [
        ((11, 12, 13, 25), (1, 1), (16, 33)),
        ((2, 1), (2, 6), (8, 31)),
        ((2,), (1, 1), (127, 32)),
        ((2,), (1, 1), (132, 65)),
        ((2,), (1, 1), (256, 256)),
        ((2, 1, 1), (2, 16), (128, 100)),  # Enough warps for each lane to take four rows.
        ((3,), (1, 2), (1, 1)),
        ((), (1, 1), (8, 8)),
        ((2,), (0, 0), (8, 8)),
        ((2,), (1, 1), (0, 8)),
        ((2,), (1, 1), (8, 0)),
    ],
)
def test_sizes(target, lengths, heads, dims):
    check(target, delta_call(lengths, heads, dims, FP32, spare_rows=1))


@cases("layout", LAYOUTS)
@cases("swaps_state", [False, True])
def test_layouts(target, layout, swaps_state):
    call = delta_call((1, 3), (1, 2), (32, 40), BF16)
    check(target, call, place(target, call, layout, swaps_state))


@cases("dtype", FLOATS)
def test_raw_gates(target, dtype):
    call = delta_call((4, 2), (1, 2), (16, 8), FP32)
    g = torch.tensor([-100.0, -3, 0, 2, 25, 100]).repeat(2, 1).T
    raw = {"g": g, "beta": g.flip(0), "A_log": torch.tensor([-4.0, 1]), "dt_bias": torch.randn(2)}
    check(target, call | {name: values.to(dtype) for name, values in raw.items()})


def test_a_scale_and_no_norm(target):
    call = delta_call((5,), (1, 1), (16, 8), FP32)
    check(target, call | {"k": call["k"] / 5, "scale": -2.0, "use_qk_l2norm": False})


def test_each_token_is_a_sequence_by_default(target):
    call = delta_call((1, 1, 1), (1, 1), (16, 8), FP32)
    check(target, call | dict.fromkeys(["cu_seqlens", "state_indices", "has_initial_state"]))


def single_tokens(states, value_dim=32, dtype=BF16, state_dtype=FP32):
    """A GPU has a leaner kernel for keys of 128, if the values fill its warps."""
    call = delta_call((1,) * len(states), (1, 2), (128, value_dim), dtype, state_dtype)
    return call | {"cu_seqlens": None, "state_indices": ints(*states)}


@cases(
    "value_dim, dtype, state_dtype",
    [(32, FP32, FP32), (64, BF16, FP32), (32, FP16, FP16), (33, BF16, FP32)],
)
def test_a_decode_step(target, value_dim, dtype, state_dtype):
    call = single_tokens((4, 0, -1, 2), value_dim, dtype, state_dtype)
    check(target, call | {"A_log": torch.tensor([-4.0, 1]), "dt_bias": torch.randn(2).to(dtype)})


@pytest.mark.one_width
def test_a_decode_step_of_so_many_sequences_that_a_gpu_takes_whole_blocks(target):
    check(target, single_tokens(range(36), 128))


def test_a_bad_state_in_a_decode_step(target):
    placed = place(target, single_tokens((0, 3)))
    target.reports_bad_index("state_indices holds 3", ops.gated_delta_rule, **placed)


def test_decode_steps_give_the_bits_of_one_call(target):
    call = delta_call((3,), (1, 2), (128, 32), FP32)
    whole, stepped = place(target, call), place(target, call)
    target.run(ops.gated_delta_rule, **whole)
    for token in range(3):
        names = "q", "k", "v", "g", "beta", "out"
        step = {name: stepped[name][token : token + 1] for name in names}
        target.run(ops.gated_delta_rule, **stepped | step | {"cu_seqlens": None, "max_seqlen": 1})
    for name in ("out", "state"):
        assert_same_bits(stepped[name], whole[name])


@cases("dtype", FLOATS)
def test_what_is_not_needed_is_not_read(target, dtype):
    call = delta_call((35, 2, 40, 0, 33), (1, 1), (16, 8), dtype, spare_rows=3)
    call["state_indices"] = ints(0, 1, -1, 2, 3)
    call["state"][1] = call["state"][3] = math.nan  # They have no initial state.
    for name in ("q", "k", "v", "g", "beta"):
        call[name][37:77] = call[name][110:] = math.nan
    check(target, call)


@cases("dtype", FLOATS)
@cases("log_gate", [-30, -1e4, -math.inf])
def test_a_strong_decay_gives_no_nan(target, log_gate, dtype):
    unit, values = torch.eye(8, dtype=dtype)[2], torch.arange(1, 65, dtype=dtype)
    call = delta_call((64,), (1, 1), (8, 8), dtype) | {"scale": 1.0, "use_qk_l2norm": False}
    call |= {"q": unit.expand(64, 1, 8), "k": unit.expand(64, 1, 8)}
    call |= {"g": torch.full((64, 1), float(log_gate)), "beta": torch.full((64, 1), 0.5)}
    placed = place(target, call | {"v": values[:, None, None].expand(64, 1, 8)})
    target.run(ops.gated_delta_rule, **placed)
    assert_close(placed["out"][:, 0, 0], values / 2)
    assert_close(placed["state"][1, 0], 32 * unit.expand(8, 8), scale=1)


def speculating_call():
    call = delta_call((3, 2, 1, 0, 3), (1, 2), (16, 12), BF16)
    entries = ints([0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 9, 9], [10, -1, 11])
    return call | {
        "state": torch.randn(12, 2, 12, 16) / 8,
        "state_indices": entries,
        "num_accepted_tokens": ints(2, 1, 3, 1, 1),
    }


@cases("accepted", [(2, 1, 3, 1, 1), (3, 3, 1, 2, 2)])
def test_speculation(target, accepted):
    check(target, speculating_call() | {"num_accepted_tokens": ints(*accepted)})


@cases("dtype", [FP32, BF16])
def test_any_division_gives_the_whole(target, dtype):
    call = delta_call((110,), (1, 1), (16, 8), dtype)
    placed = place(target, call)
    for first, end in (0, 1), (1, 3), (3, 70), (70, 109):
        part = {name: placed[name][first:end] for name in ("q", "k", "v", "g", "beta", "out")}
        part |= {"cu_seqlens": target.input([0, end - first]), "max_seqlen": end - first}
        target.run(ops.gated_delta_rule, **placed | part)
    check(target, call, placed | {"cu_seqlens": target.input([109, 110])})


@pytest.mark.one_width
@cases("form", ["chunk", "recurrent"])
def test_matches_transformers(target, form):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    call = delta_call((70,), (2, 4), (16, 8), FP32)
    q, k = (call[name].repeat_interleave(2, 1)[None] for name in "qk")
    # The wrapper prefers FLA where that is installed.
    out, state = inspect.unwrap(getattr(qwen, f"torch_{form}_gated_delta_rule"))(
        *(q, k, call["v"][None]),
        g=call["g"][None],
        beta=call["beta"][None],
        initial_state=call["state"][1:].mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    placed = place(target, call, swaps_state=True)
    target.run(ops.gated_delta_rule, **placed)
    # Theirs is fp32 too.
    torch.testing.assert_close((placed["out"].cpu(), placed["state"][1:].mT.cpu()), (out[0], state))


@cases(
    "change, pattern",
    [
        ({"state_indices": ints(0, 3)}, r"state_indices holds 3, .* \[0, 3\)"),
        ({"cu_seqlens": ints(0, 2, 73)}, "cu_seqlens holds 73"),
        ({"cu_seqlens": ints(0, 70, 2)}, "cu_seqlens holds 70"),
    ],
)
def test_bad_indices(target, change, pattern):
    call = delta_call((2, 70), (1, 1), (8, 8), BF16) | change
    target.reports_bad_index(pattern, ops.gated_delta_rule, **place(target, call))


@cases(
    "name, place_in_it, value",
    [
        ("num_accepted_tokens", 0, 4),
        ("num_accepted_tokens", 0, -1),
        ("state_indices", (0, 1), 12),
        ("state_indices", (0, 2), -2),
        ("cu_seqlens", 1, 4),
    ],
)
def test_bad_indices_while_speculating(target, name, place_in_it, value):
    call = speculating_call()
    call[name][place_in_it] = value
    target.reports_bad_index(f"{name} holds {value}", ops.gated_delta_rule, **place(target, call))


@cases(
    "change, pattern",
    [
        ({"q": torch.ones(5, 2, 257)}, r"head of q must have at most 256 .*\[5, 2, 257\]"),
        ({"v": torch.ones(5, 3, 4)}, "heads of v must be a multiple of those of q, got 3 and 2"),
        ({"g": torch.ones(5, 2)}, r"g must have shape \[5, 4\]"),
        ({"A_log": torch.ones(4)}, "together, got only A_log"),
        ({"max_seqlen": -1}, "max_seqlen .* got -1"),
        ({"state": torch.ones(3, 4, 8, 4)}, r"state must have shape \[3, 4, 4, 8\]"),
        ({"state": torch.ones(3, 4, 4, 8).half()}, "state must be float32 .* got float16"),
        ({"num_accepted_tokens": ints(1, 1)}, "state_indices must have rank 2"),
        ({"num_accepted_tokens": ints(1, 1), "state_indices": None}, "needs state_indices"),
    ],
)
@pytest.mark.one_width
def test_bad_arguments(target, change, pattern):
    call = delta_call((2, 3), (2, 4), (8, 4), FP32) | change
    target.refuses(ops.ArgumentError, pattern, ops.gated_delta_rule, **place(target, call))
