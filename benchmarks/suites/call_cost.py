"""What one call costs on the host: 16 elements from Python, natively and through PyTorch."""

import itertools
import timeit

import torch

import infini.ops.torch  # noqa: F401  (Registers torch.ops.infini.)
from benchmarks.bench import OURS, Bench, Result
from infini import ops

CALLS = 500  # Few enough that a GPU's queue of launches never fills.

# The operator, its slot, and its inputs.
CASES = [("add", 0, "a, b"), ("add", 1, "a, b"), ("abs", 8, "a"), ("mm", 8, "a, b")]

MODES = {
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "grad on": torch.enable_grad,
}
# The operator by its name, and one overload, as compiled code calls it.
TORCH_OPS = {"torch.ops": "torch.ops.infini.add", "overload": "torch.ops.infini.add.short"}
PEERS = {
    "eager": "torch.add(a, b, out=out)",
    "aten.add.out": "torch.ops.aten.add.out(a, b, out=out)",
}


def compare(
    bench: Bench, operator: str, case: str, statements: dict[str, str], **names: object
) -> None:
    """Times statements that all compute `out` from `a` and `b`."""
    a, b, out = (bench.randn(4, 4, dtype=torch.float32) for _ in range(3))
    names |= {"a": a, "b": b, "out": out, "torch": torch}
    exec(statements["eager"], names)
    expected = out.clone()
    for statement in statements.values():
        out.zero_()
        exec(statement, names)
        torch.testing.assert_close(out, expected)
    times: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(41):
        for name, statement in statements.items():
            ops.check_errors(bench.device)  # Drains the queue.
            seconds = timeit.timeit(statement, number=CALLS, globals=names)
            times[name].append(seconds / CALLS * 1e6)
    medians = {name: sorted(each)[len(each) // 2] for name, each in times.items()}
    bench.record(Result(bench.device, operator, case, medians))


def run(bench: Bench) -> None:
    for operator, slot, inputs in CASES:
        case = f"host time, slot {slot}" if slot else "host time, 16 float32"
        slots = getattr(ops, operator.capitalize()).active_implementation_indices
        if not bench.wants(operator, case) or (slot and slot not in slots(bench.device)):
            continue
        choice = f", implementation_index={slot}" if slot else ""
        statements = {OURS: f"ours({inputs}, out{choice})", "eager": f"theirs({inputs}, out=out)"}
        functions = {"ours": getattr(ops, operator), "theirs": getattr(torch, operator)}
        compare(bench, operator, case, statements, **functions)
    for (form, function), (name, mode) in itertools.product(TORCH_OPS.items(), MODES.items()):
        case = f"host time, {form}, {name}"
        if bench.wants("add", case):
            # Suites run in inference mode, which would stay on within the other two.
            with torch.inference_mode(False), mode():
                compare(bench, "add", case, {OURS: f"{function}(a, b, out)", **PEERS})
