"""At ten times the usual size, a call takes at most ten times the memory.

So does attention, whose work grows faster. `python -m benchmarks scaling` shows the time.
"""

import ctypes
import re
from pathlib import Path

import pytest
import torch

from benchmarks.bench import Bench
from benchmarks.suites.scaling import FACTOR, WORKLOADS, Workload
from infini import ops

pytestmark = [pytest.mark.slow, pytest.mark.alone]

# Allocators round up, and the device's pool takes 32 MiB at a time.
SLACK_BYTES = 2**26


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def peak_bytes(call, device):
    """What the call takes beyond its arguments, on the host and on the device."""
    ops.check_errors(device)
    ops.Add.clear_cache()
    if device == "cuda":
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is reused would not show.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = status_bytes("VmRSS")
    call()
    # Before the stream is waited for, which is when the pool gives memory back.
    on_device = free - torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    ops.check_errors(device)
    return status_bytes("VmHWM") - resident + on_device


def assert_linear(workload, device):
    bench, size = Bench(device), workload.usual_size(device)
    calls = [workload.prepare(bench, each) for each in (size, FACTOR * size)]
    for call in calls:  # Loads the kernels and libraries that either size needs.
        call()
    usual, large = (peak_bytes(call, device) for call in calls)
    assert large <= FACTOR * usual + SLACK_BYTES


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda w: f"{w.operator}-{w.growing}")
def test_memory_grows_no_faster_than_the_size(workload, device):
    assert_linear(workload, device)


def test_stored_scores_would_be_noticed(device):
    def scores(bench, tokens):
        x = bench.randn(tokens, 8, dtype=torch.float32)
        return lambda: x @ x.T

    with pytest.raises(AssertionError):
        assert_linear(Workload("scores", "tokens", scores, 1024, 4096), device)
