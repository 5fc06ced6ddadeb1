"""What the operators' own tables, which also run these slots, leave out."""

import pytest
import torch

from infini import ops
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.support.target import Target

VARLEN = [p for p in varlen.PROBLEMS if p not in varlen.TILES and not p.page and not p.alibi]


@pytest.mark.parametrize("problem", VARLEN, ids=str)
def test_varlen(device, problem):
    varlen.test_varlen(Target(device, None, 8), problem)


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.half, "Flash"), (torch.float, "Plain")])
def test_varlen_uses_the_flash_kernel_where_torch_has_it(device, dtype, kernel):
    target = Target(device, None, 8)
    arguments = varlen.arguments_of(target, varlen.RAGGED.but(dtype=dtype))
    (ran,) = target.run(ops.flash_attn_varlen_func, **arguments)
    assert f"Aten{kernel if device == 'cuda' else 'Plain'}Attention" in ran


def test_varlen_declines_seqused_k(device):
    target = Target(device, None, 8)
    arguments = varlen.arguments_of(target, varlen.RAGGED)
    arguments["seqused_k"] = target.input(varlen.RAGGED.key_lengths())
    target.refuses(ops.UnsupportedError, "slot 8", ops.flash_attn_varlen_func, **arguments)


def test_varlen_declines_pages(device):
    target = Target(device, None, 8)
    arguments = varlen.arguments_of(target, varlen.RAGGED.but(page=256))
    target.refuses(ops.UnsupportedError, "slot 8", ops.flash_attn_varlen_func, **arguments)


@pytest.mark.parametrize("slot", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dropout_follows_the_generator(device, dtype, slot):
    q, k, v = torch.randn(3, 2, 4, 24, 32, dtype=dtype, device=device)
    torch.manual_seed(5)
    expected = [torch.nn.functional.scaled_dot_product_attention(q, k, v, None, 0.4) for _ in "ab"]
    torch.manual_seed(5)
    for each in expected:
        out = torch.empty_like(q)
        ops.scaled_dot_product_attention(
            q, k, v, None, 0.4, False, None, False, out, implementation_index=slot
        )
        torch.testing.assert_close(out, each)
    assert not torch.equal(*expected)


def cache_write(target, tokens, slots, dtype=torch.float32, cache_format="auto"):
    """A call on one page of four places, and its value cache, which starts as nines."""
    tokens = target.input(torch.tensor(tokens).view(-1, 1, 1))
    caches = [target.inout(torch.full(s, 9, dtype=dtype)) for s in ((1, 1, 1, 4, 1), (1, 1, 1, 4))]
    scale = target.input([2.0])
    call = ops.reshape_and_cache, tokens, tokens, *caches, target.input(slots), cache_format
    return (*call, scale, scale), caches[1].view(4)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [([2, -1, 0], [3, 9, 1, 9]), ([-1, 3], [9, 9, 9, 2]), ([-1, -1, -1], [9, 9, 9, 9])],
)
def test_padding_is_skipped(device, slots, expected):
    target = Target(device, None, 1)
    call, cache = cache_write(target, [1.0, 2, 3], slots)
    target.run(*call)
    assert cache.tolist() == expected


@pytest.mark.parametrize("bad", [4, -2])
def test_a_slot_out_of_range(device, bad):
    target = Target(device, None, 1)
    call, cache = cache_write(target, [1.0, 2], [1, bad])
    target.reports_bad_index(rf"reshape_and_cache: slot_mapping holds {bad},.*\[0, 4\)", *call)
    assert cache.tolist() == [9, 9 if device == "cpu" else 1, 9, 9]


def test_fp8_is_scaled_and_saturated(device):
    target = Target(device, None, 1)
    call, cache = cache_write(target, [1.0, 3, 1000, -1000], [0, 1, 2, 3], torch.uint8, "fp8")
    target.run(*call)
    assert cache.tolist() == [48, 60, 126, 254]
