"""What one call costs on the host: 16 elements from Python, natively and through PyTorch."""

import timeit

import torch

from benchmarks.bench import OURS, Bench, Result
from infini import ops

CALLS = 500  # Few enough that a GPU's queue of launches never fills.

# The operator, its slot, and its inputs.
CASES = [("add", 0, "a, b"), ("add", 1, "a, b"), ("abs", 8, "a"), ("mm", 8, "a, b")]


def run(bench: Bench) -> None:
    a, b, out = (bench.randn(4, 4, dtype=torch.float32) for _ in range(3))
    for operator, slot, inputs in CASES:
        case = f"host time, slot {slot}" if slot else "host time, 16 float32"
        slots = getattr(ops, operator.capitalize()).active_implementation_indices
        if not bench.wants(operator, case) or (slot and slot not in slots(bench.device)):
            continue
        names = {"ours": getattr(ops, operator), "theirs": getattr(torch, operator)}
        names |= {"a": a, "b": b, "out": out}
        choice = f", implementation_index={slot}" if slot else ""
        statements = {OURS: f"ours({inputs}, out{choice})", "eager": f"theirs({inputs}, out=out)"}
        exec(statements[OURS], names)
        torch.testing.assert_close(out, eval(f"theirs({inputs})", names))
        times: dict[str, list[float]] = {name: [] for name in statements}
        for _ in range(41):
            for name, statement in statements.items():
                ops.check_errors(bench.device)  # Drains the queue.
                seconds = timeit.timeit(statement, number=CALLS, globals=names)
                times[name].append(seconds / CALLS * 1e6)
        medians = {name: sorted(each)[len(each) // 2] for name, each in times.items()}
        bench.record(Result(bench.device, operator, case, medians))
