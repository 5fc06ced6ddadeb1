"""What one call costs on the host: a 16-element `add` from Python."""

import timeit

import torch

from benchmarks.bench import OURS, Bench, Result
from infini import ops

CALLS = 500  # Few enough that a GPU's queue of launches never fills.


def run(bench: Bench) -> None:
    if not bench.wants("add", "host time"):
        return
    a, b, out = (bench.randn(16, dtype=torch.float32) for _ in range(3))
    ops.add(a, b, out)
    torch.testing.assert_close(out, a + b)
    names = {"ours": ops.add, "theirs": torch.add, "a": a, "b": b, "out": out}
    statements = {OURS: "ours(a, b, out)", "eager": "theirs(a, b, out=out)"}
    times: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(41):
        for name, statement in statements.items():
            ops.check_errors(bench.device)  # Drains the queue.
            times[name].append(timeit.timeit(statement, number=CALLS, globals=names) / CALLS * 1e6)
    medians = {name: sorted(each)[len(each) // 2] for name, each in times.items()}
    bench.record(Result(bench.device, "add", "host time, 16 float32", medians))
