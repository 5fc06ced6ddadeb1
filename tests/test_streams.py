"""Streams, CUDA graphs and scratch memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from infini import ops
from tests.support import assert_same_bits

pytestmark = pytest.mark.cuda

SLEEP_CYCLES = 50_000_000


def decode_step(keys):
    """A call that splits its keys, and so takes scratch memory; and its output."""
    q = torch.randn(1, 1, 8, 128, dtype=torch.bfloat16, device="cuda")
    k, v = (torch.randn(1, keys, 2, 128, dtype=q.dtype, device="cuda") for _ in range(2))
    out = torch.empty_like(q)
    return lambda: ops.flash_attn_with_kvcache(q, k, v, out), out


@pytest.mark.parametrize("way", ["current", "zero", "object", "integer", "default object"])
def test_work_is_ordered_on_the_stream(way):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    ops.add(x, x, x)  # Loading a kernel for the first time would wait for the device.
    x.fill_(0)
    used = torch.cuda.default_stream() if way == "default object" else side
    other = side if way == "default object" else torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(used):
        torch.cuda._sleep(SLEEP_CYCLES)
        x.fill_(1)
    stream = {"current": None, "zero": 0, "integer": used.cuda_stream}.get(way, used)
    with torch.cuda.stream(used if way in ("current", "zero") else other):
        ops.add(x, x, x, stream=stream)
    torch.cuda.synchronize()
    assert x.tolist() == [2] * 4


def test_a_graph_keeps_its_scratch():
    step, out = decode_step(8192)
    step()
    expected = out.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    decode_step(200_000)[0]()
    ops.FlashAttnWithKvcache.clear_cache()
    bystanders = [torch.full((1 << 16,), 7.0, device="cuda") for _ in range(64)]
    for _ in range(3):
        out.zero_()
        graph.replay()
        assert_same_bits(out, expected)
    assert all(bool((tensor == 7).all()) for tensor in bystanders)


def test_graphs_from_one_capture_stream_replay_together():
    replays = []
    for _ in range(4):
        step, out = decode_step(16384)
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                step()
        replays.append((graph, torch.cuda.Stream(), step, out, out.clone()))
    torch.cuda.synchronize()
    for graph, stream, *_ in replays * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for *_, out, expected in replays:
        assert_same_bits(out, expected)


def test_dead_graphs_leave_nothing_that_breaks_later_ones():
    step, out = decode_step(8192)
    step()
    expected = out.clone()
    for round_ in range(6):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
            if round_ % 2:
                ops.Add.clear_cache()
        out.zero_()
        graph.replay()
        assert_same_bits(out, expected)
        del graph
        gc.collect()


def test_eight_threads_give_the_results_of_one():
    steps = [decode_step(1000 * (i + 1)) for i in range(8)]
    expected = [(step(), out.clone(), out.zero_())[1] for step, out in steps]
    torch.cuda.synchronize()

    def work(step):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):
                step()
            ops.check_errors("cuda")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [step for step, _ in steps]))
    for (_, out), one in zip(steps, expected, strict=True):
        assert_same_bits(out, one)


def test_check_errors_reports_the_first_bad_index_once():
    weight, out = torch.ones(4, 2, device="cuda"), torch.ones(1, 2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for bad in (4, 9):
            ops.embedding(weight, torch.tensor([bad], device="cuda"), out)
        with pytest.raises(IndexError, match=r"embedding: indices holds 4, .* \[0, 4\)"):
            ops.check_errors("cuda")
        ops.check_errors("nvidia:0")
