"""The source tree keeps its layers apart."""

import re
import subprocess
from pathlib import Path

import pytest

from infini import ops

ROOT = Path(__file__).parent.parent

# What each folder may include besides the public headers and itself.
MAY_USE = {
    "include": [],
    "src/core": [],
    "src/primitives": ["core"],
    "src/ops": ["core", "primitives"],
    "src/runtime": ["core"],
    "src/cpu": ["core", "primitives"],
    "src/gpu": ["core", "primitives", "runtime"],
    "src/composed": ["core", "primitives", "runtime"],
    "src/torch": ["core", "primitives", "runtime"],
    "src/python": ["core"],
}
FAMILIES = {
    "attention",
    "cache",
    "elementwise",
    "experts",
    "norm",
    "product",
    "recurrent",
    "sampling",
    "softmax",
}
SOURCES = [
    path
    for folder in ("include", "src")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cc", ".cu", ".cuh")
]


def includes(path):
    return re.findall(r'^#include ([<"])([^>"]+)', path.read_text(), re.MULTILINE)


def test_folders_include_only_what_they_may():
    assert len(SOURCES) > 100
    for path in SOURCES:
        relative = path.relative_to(ROOT).as_posix()
        folder = next(folder for folder in MAY_USE if relative.startswith(f"{folder}/"))
        allowed = [*MAY_USE[folder], folder.removeprefix("src/")]
        for _, header in includes(path):
            if (ROOT / "src" / header).is_file():
                assert header.split("/")[0] in allowed, f"{relative} includes {header}"
                if needs := {"sm80", "sm90"} & set(header.split("/")):
                    assert {"sm90", *needs} & set(path.parts), f"{relative} includes {header}"


def test_every_layer_has_the_same_families():
    for layer in ("src/primitives", "src/ops", "src/cpu", "src/gpu", "tests/ops"):
        folders = {path.name for path in (ROOT / layer).iterdir() if any(path.glob("*.*"))}
        assert folders - {"base", "__pycache__"} == FAMILIES, layer


def test_only_the_backend_includes_torch():
    for path in SOURCES:
        if not path.is_relative_to(ROOT / "src/torch"):
            folders = {header.split("/")[0] for _, header in includes(path)}
            assert not folders & {"ATen", "c10", "torch"}, path


def test_public_headers_include_only_the_standard_library():
    for path in (ROOT / "include").rglob("*.h"):
        for bracket, header in includes(path):
            assert header.startswith("infini/") or (bracket == "<" and "." not in header), path


@pytest.fixture(scope="module")
def library():
    return Path(ops.__file__).parent / "lib/libinfiniops.so"


def test_the_library_links_neither_torch_nor_a_driver(library):
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    assert needed
    assert not [name for name in needed if re.search("torch|c10|cuda|cublas|python", name)]
