"""How one call is timed, and the ceilings that it is held against."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from infini import ops

Call = Callable[[], object]

_LEAST_CALLS = 8


def time_on_gpu(calls: Sequence[Call], seconds: float) -> float:
    """Microseconds per call, from the median replay of one graph of all the calls."""
    calls = list(calls) * -(-_LEAST_CALLS // len(calls))
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # A capture cannot free what dead graphs have left.
    calls[0]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # Libraries set up their per-stream state outside the capture.
        stream.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 6 or time.perf_counter() < deadline:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times) / len(calls)


def time_on_host(calls: Sequence[Call], seconds: float) -> float:
    """Microseconds per call, from the median pass over all the calls."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[1:]) / len(calls)


def measure_ceilings(device: str) -> dict[str, float]:
    """Bytes per second of the fastest plain read, and of the fastest copy (read plus written)."""
    timer = time_on_host if device == "cpu" else time_on_gpu
    source = torch.empty(2**29, device=device).fill_(1.5)
    copy = torch.zeros_like(source)
    rows, ones = source.view(-1, 4096), torch.ones(1, 4096, device=device)
    sums = torch.empty(1, len(rows), device=device)
    # No one kernel is the fastest everywhere. `copy_` is left out: a graph gives it to the slower
    # copy engine.
    reads: list[Call] = [source.sum, source.max, lambda: ops.linear(ones, rows, None, sums)]
    copies: list[Call] = [lambda: torch.neg(source, out=copy), lambda: ops.relu(source, copy)]
    return {
        "read": source.nbytes / min(timer([call], 0) for call in reads) * 1e6,
        "copy": 2 * source.nbytes / min(timer([call], 0) for call in copies) * 1e6,
    }
