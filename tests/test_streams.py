"""Streams, CUDA graphs and scratch memory."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from infini import ops
from tests.support import assert_same_bits
from tests.test_intake import OnlyDlpack

pytestmark = pytest.mark.cuda

SLEEP_CYCLES = 50_000_000


def decode_step(keys):
    """A call that splits its keys, and so takes scratch memory; and its output."""
    q = torch.randn(1, 1, 8, 128, dtype=torch.bfloat16, device="cuda")
    k, v = (torch.randn(1, keys, 2, 128, dtype=q.dtype, device="cuda") for _ in range(2))
    out = torch.empty_like(q)
    return lambda **options: ops.flash_attn_with_kvcache(q, k, v, out, **options), out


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


def test_an_empty_workspace_tells_the_size_that_is_needed():
    q = torch.randn(1, 1, 2, 64, device="cuda")
    caches, angles = torch.randn(2, 1, 8, 2, 64).cuda(), torch.randn(2, 8, 32).cuda()
    out = torch.empty_like(q)

    def step(**options):  # The turned queries go to scratch memory.
        ops.flash_attn_with_kvcache(q, *caches, q, q, *angles, cache_seqlens=3, out=out, **options)

    step()
    expected, size = out.clone(), 0
    out.zero_()
    for _ in range(4):  # A call may take scratch memory more than once.
        workspace = torch.zeros(size, dtype=torch.uint8, device="cuda")
        try:
            step(workspace=workspace)
            break
        except ops.ArgumentError as error:
            size = int(re.search(r"workspace must have at least (\d+) bytes", str(error))[1])
    assert workspace.any()
    assert_same_bits(out, expected)


@pytest.fixture
def busy_stream():
    """A function that keeps a stream busy. Loading kernels and allocating would wait for it."""
    x = torch.zeros(1024, device="cuda")
    ops.add(x, x, x.fill_(0))
    spare = [x.cpu().pin_memory() for _ in range(12)], [x.clone() for _ in range(12)]
    del spare

    def occupy(stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10 * SLEEP_CYCLES)
        return stream

    return occupy


def test_a_copy_from_a_dropped_pinned_tensor(busy_stream):
    outs = torch.zeros(4, 1024, device="cuda")
    busy_stream(torch.cuda.current_stream())
    for i, out in enumerate(outs):
        ops.copy(torch.full((1024,), float(i)).pin_memory(), True, out)
    assert outs.mean(1).tolist() == [0, 1, 2, 3]


def test_a_copy_to_a_dropped_pinned_tensor(busy_stream):
    x = torch.ones(1024, device="cuda")
    busy_stream(torch.cuda.current_stream())
    ops.copy(x, True, torch.zeros(1024).pin_memory())
    bystanders = [torch.zeros(1024).pin_memory() for _ in range(8)]
    torch.cuda.synchronize()
    assert not any(tensor.any() for tensor in bystanders)


@pytest.mark.parametrize("wrap", [lambda t: t, OnlyDlpack], ids=["torch", "dlpack"])
def test_tensors_dropped_after_a_call_on_another_stream(busy_stream, wrap):
    x, dropped_out, out = (torch.ones(1024, device="cuda") for _ in range(3))
    side = busy_stream(torch.cuda.Stream())
    ops.add(wrap(x), wrap(x), wrap(dropped_out), stream=side)
    ops.add(wrap(dropped_out), wrap(x), out, stream=side)
    del x, dropped_out
    bystanders = [torch.full((1024,), 7.0, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert out.tolist() == [3] * 1024
    assert all(bool((tensor == 7).all()) for tensor in bystanders)


def test_arguments_are_held_no_longer_than_needed(busy_stream):
    x, host = torch.zeros(1024, device="cuda"), torch.zeros(1024).pin_memory()
    stream = busy_stream(torch.cuda.current_stream())

    def outlives_the_call(call, tensor):
        call(tensor)
        return weakref.ref(tensor)

    # Outside an `assert`, whose operands pytest keeps alive.
    arguments = [
        outlives_the_call(lambda t: ops.add(t, t, x), x[:]),
        outlives_the_call(lambda t: ops.add(t, t, x, stream=stream), x[:]),
        outlives_the_call(lambda t: ops.copy(t, False, x), host[:]),
    ]
    assert [argument() for argument in arguments] == [None] * 3
    side = busy_stream(torch.cuda.Stream())
    workspace = outlives_the_call(lambda t: ops.add(x, x, x, stream=side, workspace=t), x.clone())
    assert workspace() is not None
    ops.check_errors("cuda", side)
    assert workspace() is None


def test_held_arguments_do_not_disturb_a_capture(busy_stream):
    x, y = torch.ones(2, 1024, device="cuda")
    host, graph = torch.ones(1024).pin_memory(), torch.cuda.CUDAGraph()
    side = busy_stream(torch.cuda.Stream())
    ops.add(y, y, y, stream=side)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        ops.copy(host, True, x)
        ops.add(x, x, x)
        graph.capture_end()
    host.fill_(3)
    graph.replay()
    assert x.tolist() == [6] * 1024


@pytest.mark.parametrize(
    "wait",
    [
        lambda x, host: ops.copy(x, False, host),
        lambda x, host: ops.copy(x, True, host),  # To pageable memory, the driver waits.
        lambda x, host: ops.check_errors("cuda"),
    ],
)
def test_other_threads_run_while_a_call_waits(busy_stream, wait):
    x, host = torch.ones(1024, device="cuda"), torch.zeros(1024)
    wait(x, host)
    stream, seen_busy = busy_stream(torch.cuda.current_stream()), []
    timer = threading.Timer(0.02, lambda: seen_busy.append(not stream.query()))
    timer.start()
    wait(x, host)
    timer.join()
    assert seen_busy == [True]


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


def test_serial_graphs_outlive_the_first_of_them(monkeypatch):
    monkeypatch.setenv("INFINI_OPS_SERIAL_GRAPHS", "1")
    step, out = decode_step(8192)
    step()
    expected = out.clone()
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            step()
    # What the first one took must outlive it.
    del graphs[0]
    gc.collect()
    ops.Add.clear_cache()
    bystanders = [torch.full((1 << 16,), 7.0, device="cuda") for _ in range(64)]
    for graph in graphs * 2:
        out.zero_()
        graph.replay()
        assert_same_bits(out, expected)
    assert all(bool((tensor == 7).all()) for tensor in bystanders)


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
