"""The backend's work is ordered on the caller's stream. tests/cpp has the guard without a GPU."""

import pytest
import torch

from infini import ops
from tests.torch_backend import providers

pytestmark = pytest.mark.cuda

# Some 50 ms: work on any other stream is long done by then, and has read the old input.
DELAY_CYCLES = 100_000_000


def varlen(slot):
    offsets = torch.tensor([0, 4], dtype=torch.int32, device="cuda")
    return lambda x, out, **stream: ops.flash_attn_varlen_func(
        x, x, x, offsets, offsets, 4, 4, out, implementation_index=slot, **stream
    )


def kvcache(x, out, **stream):
    ops.flash_attn_with_kvcache(*[x[None]] * 3, out[None], implementation_index=16, **stream)


# Each turns an `x` of ones into an `out` of ones, and zeros into zeros.
CALLS = {
    "generated": lambda: ops.abs,
    "hand-written": lambda: (
        lambda x, out, **stream: ops.add(x, x, 0, out, implementation_index=1, **stream)
    ),
    "flash-slot8": lambda: varlen(8),
    "flash-slot16": lambda: varlen(16),
    "kvcache-slot16": lambda: kvcache,
}


@pytest.fixture(params=CALLS)
def call(request):
    with providers.flash_attn("cuda", []):
        yield CALLS[request.param]()


def is_ordered_on(busy, current, call, **stream):
    """Whether `call` sees what is written on `busy` after a delay."""
    x, out = torch.zeros(2, 4, 2, 64, dtype=torch.float16, device="cuda")
    torch.cuda.synchronize()
    for warm in (busy, current):  # Loading a kernel or allocating would wait for the delay.
        with torch.cuda.stream(warm):
            call(x, out)
            x.fill_(0)
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(DELAY_CYCLES)
        x.fill_(1)
    with torch.cuda.stream(current):
        call(x, out, **stream)
        assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    return bool((out == 1).all())


def test_work_is_on_the_given_stream(call):
    given, current = torch.cuda.Stream(), torch.cuda.Stream()
    assert is_ordered_on(given, current, call, stream=given)


def test_the_default_stream_can_be_given(call):
    default = torch.cuda.default_stream()
    assert is_ordered_on(default, torch.cuda.Stream(), call, stream=default)


def test_with_none_given_work_follows_the_current_stream(call):
    current = torch.cuda.Stream()
    assert is_ordered_on(current, current, call)


def test_work_on_another_stream_would_be_noticed(call):
    assert not is_ordered_on(torch.cuda.Stream(), torch.cuda.Stream(), call)


def test_the_stream_is_restored_after_an_error():
    x, current = torch.ones(2, 3, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(current):
        with pytest.raises(ops.ArgumentError):
            ops.mm(x, x, x.clone(), stream=torch.cuda.Stream())
        assert torch.cuda.current_stream() == current


def test_a_graph_replays_generated_and_hand_written_calls():
    x, out = torch.zeros(2, 2, 1, 4, device="cuda")
    slots = torch.tensor([1, -1], device="cuda")
    key_cache, value_cache = torch.zeros(1, 1, 1, 2, 4).cuda(), torch.zeros(1, 1, 4, 2).cuda()
    scale = torch.ones(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.abs(x, out)
        ops.reshape_and_cache(
            out, x, key_cache, value_cache, slots, "auto", scale, scale, implementation_index=1
        )
    x.fill_(-3)
    graph.replay()
    assert key_cache.flatten().tolist() == [0] * 4 + [3] * 4
    assert value_cache.flatten().tolist() == [0, -3] * 4
    slots.fill_(2)
    graph.replay()
    with pytest.raises(ops.BadIndexError, match=r"slot_mapping holds 2, .* \[0, 2\)"):
        ops.check_errors("cuda")
