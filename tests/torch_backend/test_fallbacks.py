"""Slot 1 on platforms that lack a primitive, run here on the operators' own cases."""

import pytest
import torch

from infini import ops
from infini.ops import _check
from tests.ops.attention import test_flash_attn_varlen_func as varlen
from tests.ops.attention import test_flash_attn_with_kvcache as kvcache
from tests.ops.attention import test_fp8_queries as fp8_queries
from tests.ops.attention import test_seqused_k as seqused_k
from tests.ops.attention import test_sinks as sinks
from tests.ops.cache import test_kv_cache as caches
from tests.support.target import Target


@pytest.fixture
def fallback(device, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_TORCH_FALLBACKS", "1")
    return Target(device, None, 1)


def test_the_slot_is_offered_only_where_it_is_needed(device, monkeypatch):
    assert ops.FlashAttnWithKvcache.active_implementation_indices(device) == [0]
    monkeypatch.setenv("INFINI_OPS_TORCH_FALLBACKS", "1")
    assert ops.FlashAttnWithKvcache.active_implementation_indices(device) == [0, 1]


@pytest.mark.parametrize("problem", [p for p in varlen.PROBLEMS if p.page or p.alibi], ids=str)
def test_varlen(fallback, problem):
    varlen.test_varlen(fallback, problem)


@pytest.mark.parametrize("problem", [kvcache.DECODE, *kvcache.OTHERS], ids=str)
def test_kvcache(fallback, problem):
    kvcache.test_other_problems(fallback, problem)


@pytest.mark.parametrize("page", [None, 16])
def test_entries_and_left_pads(fallback, page):
    kvcache.test_entries_and_left_pads(fallback, 2, page)


@pytest.mark.parametrize(("pairs", "interleaved"), [(0, False), (8, False), (32, True)])
@pytest.mark.parametrize(
    "problem",
    [
        kvcache.batch(1, 70, 3, 18),
        kvcache.batch(3, 70, 3, 18, page=16, causal=True),
        kvcache.batch(3, 70, 3, 18, fp8=kvcache.E4M3, page=16, causal=True),
    ],
    ids=str,
)
def test_append(fallback, problem, pairs, interleaved):
    kvcache.test_append(fallback, problem, pairs, interleaved)


def test_sinks(fallback):
    varlen.run_and_check(fallback, sinks.RAGGED.but(page=16, sink_dtype=torch.bfloat16))
    sinks.test_appended_keys(fallback)


@pytest.mark.parametrize("problem", seqused_k.PROBLEMS, ids=str)
def test_seqused_k(fallback, problem):
    seqused_k.test_lengths_and_padding(fallback, problem, 3)


@pytest.mark.parametrize("slot", [1, 8])
def test_fp8_queries_are_refused(fallback, slot):
    problem = fp8_queries.PREFILL
    arguments = varlen.arguments_of(fallback, problem) | problem.options(fallback)
    call = ops.flash_attn_varlen_func
    pattern = f"no implementation in slot {slot}"
    fallback.refuses(ops.UnsupportedError, pattern, call, **arguments, implementation_index=slot)


def test_a_bad_page_raises_before_the_append(fallback):
    new = fallback.input(torch.ones(1, 1, 1, 8))
    pages = [fallback.inout(torch.zeros(2, 4, 1, 8)) for _ in "kv"]
    options = {"cache_seqlens": 5, "block_table": fallback.input([[2, 1]])}
    options["out"] = fallback.output(new.shape, new.dtype)
    call = ops.flash_attn_with_kvcache, new, *pages, new, new
    fallback.refuses(ops.BadIndexError, "block_table holds 2", *call, **options)


@pytest.mark.parametrize("options", [{}, {"format": "fp8", "per_head": True, "heads": 3}])
def test_reshape_and_cache_flash(fallback, options):
    caches.test_reshape_and_cache_flash(fallback, options, torch.bfloat16)


def test_kv_caching(fallback):
    caches.test_kv_caching_infinilm(fallback, 3, "padded")


def test_check_passes_in_this_slot(fallback):
    outcomes = _check.compare_operators(_check.TorchDevice(fallback.device))
    statuses = {(outcome.operator, outcome.status) for outcome in outcomes if outcome.slot == 1}
    assert ("rotary_embedding_and_cache", "ok") in statuses
    assert {status for _, status in statuses} == {"ok"}, statuses
