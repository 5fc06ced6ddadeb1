"""Rewrites the table of operators by platform in docs/platforms.md from each build's registry.

Run it as `make platform-table`, which makes those builds first.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from infini.ops import _core

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/platforms.md"
TABLE = re.compile(r"^\| Operator \| CPU \|.*\n(?:\|.*\n)+", re.MULTILINE)
INSTALLED = Path(_core.__file__).parent / "lib"
LINKED_SLOT = 16

# The library that has each column's native kernels, and the platform that they register as.
COLUMNS = {
    "CPU": (INSTALLED / "libinfiniops.so", "cpu"),
    "NVIDIA": (ROOT / "build/cuda/libinfiniops.so", "nvidia"),
    "Iluvatar, MetaX, Moore, Hygon": (
        ROOT / "build/portability/tests/emulator/libemulator64.so",
        "hygon",
    ),
    "Cambricon, Ascend": (INSTALLED / "libinfiniops_composed_test.so", "cambricon"),
}

# The extension module binds to the libinfiniops that is loaded already, whichever build made it.
PRINT_REGISTRY = """
import ctypes, json, sys
library, platform = sys.argv[1:]
ctypes.CDLL(library)
from infini.ops import _core
native = [name for name in _core.operators() if _core.is_native(name, platform)]
if platform == "cpu":
    _core.load_torch_backend()
print(json.dumps({"native": native, "kernels": _core.kernels()}))
"""


@functools.cache
def registry(column: str) -> Any:
    """The `native` operators and all `kernels` of a column's build, read in a fresh process."""
    library, platform = COLUMNS[column]
    command = [sys.executable, "-c", PRINT_REGISTRY, str(library), platform]
    return json.loads(subprocess.check_output(command))


def torch_slots(name: str) -> set[int]:
    """The PyTorch backend registers the same kernels on every platform, so the CPU's tell."""
    active = set(_core.active_slots(name, "cpu")) - {0}
    registered = {slot for operator, _, _, slot, _, _ in _core.kernels() if operator == name}
    return active | (registered & {LINKED_SLOT})


def fallback_slots(name: str) -> set[int]:
    """What the backend offers on a platform where the operator is not native."""
    with mock.patch.dict(os.environ, INFINI_OPS_TORCH_FALLBACKS="1"):
        return torch_slots(name)


def table() -> str:
    if problem := _core.load_torch_backend():
        sys.exit(problem)
    columns = [registry(column)["native"] for column in COLUMNS]
    rows = [["Operator", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for name in sorted(_core.operators()):
        cells = [{0, *torch_slots(name)} if name in c else fallback_slots(name) for c in columns]
        rows.append([f"`{name}`", *(", ".join(map(str, sorted(c))) or "none" for c in cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
