"""Build the PyTorch backend against the installed torch.

It needs a C++20 compiler ($CXX, or c++), and the platform's SDK headers for an
accelerator. The result goes into this package's folder. Run it again after
changing torch.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from infini.ops import _torch_backend
from infini.ops._commands import CommandError

_PACKAGE = _torch_backend.PACKAGE
_SHARE = _PACKAGE / "share"

# The record comes last: the loader takes it as proof that the rest is in place.
_DESTINATIONS = {
    "libinfiniops_torch.so": "lib",
    "aten.h": "include/infini/ops",
    "_aten.pyi": ".",
    "torch_ops_metadata.json": ".",
    "torch_backend.txt": "lib",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sdk", type=Path, help="the accelerator's SDK, if it is not found")


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        *details, last = result.stderr.splitlines() or [f"{command[0]} failed"]
        sys.stderr.writelines(f"{line}\n" for line in details)
        raise CommandError(last)
    return result.stdout


def _script(name: str, *arguments: str | Path) -> str:
    platform = _torch_backend.record()["platform"]
    return _run(sys.executable, "-B", _SHARE / "scripts" / name, "--platform", platform, *arguments)


def _build(compiler: list[str], sdk: Path | None, work: Path) -> None:
    lines = _script("torch_flags.py", *([f"--sdk={sdk}"] if sdk else [])).splitlines()
    compiler_flags, linker_flags = map(shlex.split, lines[-2:])
    print(_script("generate_torch_ops.py", work, "--include", _PACKAGE / "include"), end="")

    def compile_together(name: str, sources: set[Path]) -> Path:
        """As one translation unit, since torch's headers take most of the time of each."""
        unit, result = work / f"{name}.cc", work / f"{name}.o"
        unit.write_text("".join(f'#include "{path}"\n' for path in sorted(sources)))
        includes = [f"-I{path}" for path in (_PACKAGE / "include", _SHARE / "src", work)]
        options = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
        _run(*compiler, *options, *includes, *compiler_flags, "-c", unit, "-o", result)
        return result

    folder = _SHARE / "src/torch"
    hand_written = {*folder.glob("ops/**/*.cc"), *folder.glob("primitives/**/*.cc")}
    with ThreadPoolExecutor() as pool:
        units = [
            pool.submit(compile_together, "boxed", set(folder.rglob("*.cc")) - hand_written),
            pool.submit(compile_together, "hand_written", hand_written),
        ]
    core = [f"-L{_PACKAGE / 'lib'}", "-linfiniops", "-Wl,-rpath,$ORIGIN"]
    objects = [unit.result() for unit in units]
    _run(*compiler, "-shared", *objects, *core, *linker_flags, "-o", work / "libinfiniops_torch.so")


def run(arguments: argparse.Namespace) -> int:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise CommandError(f"there is no C++ compiler named {compiler[0]}; install one or set CXX")
    if not os.access(_PACKAGE / "lib", os.W_OK):
        raise CommandError(f"{_PACKAGE} is not writable; run this as the user who installed it")
    print("Building the PyTorch backend; this takes about a minute.", flush=True)
    # On the package's file system, so that a running process never sees half a file.
    with tempfile.TemporaryDirectory(dir=_PACKAGE / "lib") as work:
        _build(compiler, arguments.sdk, Path(work))
        for name, folder in _DESTINATIONS.items():
            (Path(work) / name).replace(_PACKAGE / folder / name)
    _torch_backend.record.cache_clear()
    print(f"Built for torch {_torch_backend.built_for()}.")
    return 0
