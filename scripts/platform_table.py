"""Rewrites the table of operators by platform in docs/platforms.md from the registrations.

It reads the sources, since no one build has every platform.
"""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/platforms.md"
TABLE = re.compile(r"^\| Operator \| CPU \|.*?\n\n", re.DOTALL | re.MULTILINE)

# The sources that register each column's native kernels.
COLUMNS = {
    "CPU": ["src/cpu/**/*.cc"],
    "NVIDIA": ["src/gpu/**/*.cu"],
    "Iluvatar, MetaX, Moore, Hygon": ["src/gpu/*/*.cu", "src/gpu/*/cuda_like/*.cu"],
    "Cambricon, Ascend": ["src/composed/*.cc"],
}
SLOTS = {"kHandWrittenSlot": 1, "kHandWrittenGemmSlot": 2, "kAtenSlot": 8, "kLinkedSlot": 16}


def find(pattern: str, *globs: str) -> list[re.Match[str]]:
    paths = sorted(path for glob in globs for path in ROOT.glob(glob))
    return [match for path in paths for match in re.finditer(pattern, path.read_text())]


def definitions() -> dict[str, list[str]]:
    """Each operator's class, and what it lowers to."""
    found = (
        re.findall(r"\w+", m[1]) for m in find(r"INFINI_OPS_DEFINE\((.*?)\)", "src/ops/*/*.cc")
    )
    return {operator: targets for operator, *targets in found}


def slots_by_operator(globs: list[str]) -> dict[str, list[int]]:
    lowerings = definitions()
    native = {m[1] for m in find(r"(?:_KERNEL\(|MakeKernel<)\s*(\w+),", *globs)}
    torch = "src/torch/**/*.cc"
    kernels = {(m[1], SLOTS[m[2]]) for m in find(r"AddKernel<(\w+),[^(]*\(\s*(k\w+Slot)", torch)}
    kernels |= {(m[1], 16) for m in find(r"\bLink<(\w+),", torch)}
    fallbacks = {m[1] for m in find(r"AddFallback<(\w+),", torch)}
    listed = re.findall(
        r"^- (\w+?)_?$", (ROOT / "scripts/torch_ops.yaml").read_text(), re.MULTILINE
    )
    # An operator with `Args` has kernels of its own; any other has the slots of its targets.
    has_args = {m[1] for m in find(r"struct (\w+) : Operator<(?s:.*)struct Args", "include/**/*.h")}

    def is_native(name: str) -> bool:
        return name in native or (
            bool(lowerings.get(name)) and all(map(is_native, lowerings[name]))
        )

    def kernel_slots(name: str) -> set[int]:
        if name in lowerings and name not in has_args:
            return set.intersection(*map(kernel_slots, lowerings[name]))
        slots = {slot for operator, slot in kernels if operator == name}
        return slots | ({0} if is_native(name) else {1} if name in fallbacks else set())

    names = {re.sub(r"\B([A-Z])", r"_\1", name).lower(): name for name in lowerings}
    return {
        snake: sorted(kernel_slots(name) | ({8} if snake in listed else set()))
        for snake, name in sorted(names.items())
    }


def table() -> str:
    columns = [slots_by_operator(globs) for globs in COLUMNS.values()]
    rows = [["Operator", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for name in columns[0]:
        rows.append([f"`{name}`", *(", ".join(map(str, c[name])) or "none" for c in columns)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
