"""Inside a long-running process: memory stays flat, and failures and exits are clean."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from infini import ops


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def device_bytes(device):
    """What this process's device holds, or 0 for the CPU."""
    ops.check_errors(device)
    return 0 if device == "cpu" else -torch.cuda.mem_get_info()[0]


@pytest.mark.slow
@pytest.mark.alone
def test_a_million_calls_over_100000_shapes_do_not_grow_memory(device):
    a, b, out = (torch.ones(1 << 16, device=device) for _ in range(3))

    def call_ten_times(shape):
        m, n, k = 1 + shape % 40, 1 + shape // 40 % 50, 1 + shape // 2000
        x, w, y = (t[: r * c].view(r, c) for t, r, c in ((a, m, k), (b, n, k), (out, m, n)))
        for _ in range(2):
            ops.linear(x, w, None, y)
            ops.scaled_dot_product_attention(x, w, w, out[: m * k].view(m, k))
            ops.rms_norm(x, w[0], out[: m * k].view(m, k))
            ops.add(y, y, y)
            ops.scaled_softmax_infinilm(y, 0.5, y)

    for shape in range(0, 100_000, 37):  # Loads the kernels and libraries, and fills the caches.
        call_ten_times(shape)
    before = device_bytes(device), resident_bytes()
    for shape in range(100_000):
        call_ten_times(shape)
    assert device_bytes(device) - before[0] < 16e6
    assert resident_bytes() - before[1] < 16e6


def test_the_interpreter_exits_while_threads_are_in_calls():
    code = """if True:
        import threading, time, numpy as np
        from infini import ops

        def work(x):
            while True:
                ops.add(x, x, x)

        for _ in range(4):
            threading.Thread(target=work, args=[np.zeros(1 << 18, np.float32)], daemon=True).start()
        time.sleep(0.1)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.alone
def test_running_out_of_device_memory_is_an_error_that_passes():
    q = torch.zeros(1, 1, 8, 128, dtype=torch.bfloat16, device="cuda")
    cache = torch.ones(1, 65536, 1, 128, dtype=q.dtype, device="cuda")
    out = torch.zeros_like(q)
    ops.flash_attn_with_kvcache(q, cache, cache, out)  # Splitting the keys takes scratch memory.
    out.zero_()
    ops.check_errors("cuda")
    ops.FlashAttnWithKvcache.clear_cache()
    hoard = []
    for size in (1 << 30, 1 << 25, 1 << 20):
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        with pytest.raises(ops.OutOfMemoryError, match="flash_attn_with_kvcache: allocating"):
            ops.flash_attn_with_kvcache(q, cache, cache, out)
    finally:
        hoard.clear()
        torch.cuda.empty_cache()
    assert not out.any()
    ops.flash_attn_with_kvcache(q, cache, cache, out)
    assert bool((out == 1).all())
