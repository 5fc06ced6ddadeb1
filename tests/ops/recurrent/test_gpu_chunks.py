"""The delta rule in chunks of 64 tokens, for sequences of at least 32."""

import math

import pytest
import torch

from infini import ops
from tests.support import assert_same_bits, cases, smoke
from tests.support.recurrent import delta_call, place, run_and_verify

pytestmark = pytest.mark.cuda

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _on_hopper(target):
    if target.level != "sm90":
        pytest.skip("other levels go token by token")


def check(target, call, placed=None, kernel="sm90/DeltaRuleInChunks", workspace_bytes=2**25):
    placed = placed or place(target, call)
    placed["workspace"] = target.output((workspace_bytes,), torch.uint8)
    assert run_and_verify(target, "gated_delta_rule", call, placed) == [kernel]
    return placed


@cases("dtype, state_dtype", [(BF16, FP32), (FP16, FP32), (BF16, BF16), (FP16, FP16)])
@cases(
    "lengths, heads, dims",
    [
        smoke((64,), (1, 2), (128, 128)),
        ((31, 32, 33, 0, 63, 1, 65, 129), (2, 6), (128, 128)),
        ((460,), (1, 1), (64, 200)),
        ((70, 40), (3, 3), (120, 8)),
    ],
)
def test_sizes(target, lengths, heads, dims, dtype, state_dtype):
    check(target, delta_call(lengths, heads, dims, dtype, state_dtype, spare_rows=5))


@cases(
    "lengths, heads, dims",
    [
        ((260, 200, 257, 259, 255), (2, 20), (32, 128)),  # Two consumers in a block.
        pytest.param(
            (40, 33) * 35, (1, 16), (8, 72), id="70 sequences"
        ),  # A block takes several tasks.
        ((70,) * 9, (2, 8), (16, 192)),  # The last consumer has no rows.
    ],
)
def test_many_heads(target, lengths, heads, dims):
    check(target, delta_call(lengths, heads, dims, BF16))


def test_slices_raw_gates_and_a_transposed_state(target):
    call = delta_call((100, 50), (2, 4), (128, 128), BF16)
    call |= {"g": torch.randn(150, 4).bfloat16(), "dt_bias": torch.randn(4).half()}
    call |= {"A_log": torch.tensor([-5.0, -2, 0, 3])}
    check(target, call, place(target, call, "padded", swaps_state=True))


@cases("dtype", [BF16, FP16])
def test_repeated_keys_that_overwrite_each_other(target, dtype):
    call = delta_call((200,), (1, 1), (128, 64), dtype)
    keys = call["k"][torch.randint(2, (200,))]
    gates = {"g": torch.zeros(200, 1), "beta": torch.ones(200, 1)}
    check(target, call | gates | {"q": keys, "k": keys})


def test_tiny_and_huge_keys_in_fp16(target):
    call = delta_call((90,), (1, 1), (128, 64), FP16)
    sizes = torch.tensor([0, 1e-4, 1e4], dtype=FP16).repeat(30)[:, None, None]
    check(target, call | {"q": call["q"] * sizes, "k": call["k"] * sizes, "v": call["v"] * 100})


def test_a_sequence_of_nan_harms_no_other(target):
    call = delta_call((65, 40, 33), (1, 2), (128, 128), BF16)
    for name in "qkv":
        call[name][65:105] = math.nan
    check(target, call)


def test_the_same_bits_each_time(target):
    call = delta_call((300, 77), (2, 4), (128, 128), BF16)
    first, second = check(target, call), place(target, call)
    target.run(ops.gated_delta_rule, **second, workspace=first["workspace"])
    assert_same_bits(first["out"], second["out"])
    assert_same_bits(first["state"], second["state"])


@cases(
    "dims, layout, max_seqlen, workspace_bytes",
    [
        ((136, 8), "contiguous", 40, 2**20),
        ((16, 12), "contiguous", 40, 2**20),
        ((16, 8), "offset", 40, 2**20),
        ((16, 8), "contiguous", 31, 2**20),
        ((16, 8), "contiguous", 40, 2**14),
    ],
)
def test_the_rest_goes_token_by_token(target, dims, layout, max_seqlen, workspace_bytes):
    call = delta_call((40,), (1, 1), dims, BF16) | {"max_seqlen": max_seqlen}
    check(target, call, place(target, call, layout), "portable/DeltaRuleByToken", workspace_bytes)
