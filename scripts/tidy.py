"""Runs clang-tidy on the project's C++ files in the compilation databases of some builds."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC_ONLY_OPTIONS = ("-mstringop-strategy=libcall", "-fno-extern-tls-init")
# A unity file includes sources, and the second check takes torch's `Tensor` for a slip of ours.
UNITY_CHECKS = "--checks=-bugprone-suspicious-include,-bugprone-forward-declaration-namespace"

Command = dict[str, str]


def is_unity(file: str) -> bool:
    """Such a file includes several of ours, which then share the time for torch's headers."""
    return Path(file).parent.name == "Unity"


def for_clang(command: Command) -> Command:
    compiler, *options = shlex.split(command["command"])
    options = [option for option in options if option not in GCC_ONLY_OPTIONS]
    if Path(compiler).name == "nvcc":
        toolkit, shims = Path(compiler).resolve().parents[1], ROOT / "scripts/tidy_cuda"
        compiler = "clang++"
        options = [
            *("-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"),
            *(f"-isystem{shims}", f"-isystem{toolkit}/include/cccl", "-include", "intrinsics.h"),
            *(option for option in options if option.startswith(("-D", "-I", "-std"))),
            command["file"],
        ]
    return command | {"command": shlex.join([compiler, *options])}


def own_commands(build: Path) -> dict[str, Command]:
    """One command per file. Of a kernel's CPU levels the last is kept, which has the most code."""
    folders = [ROOT / name for name in ("src", "tests", "examples")]
    return {
        command["file"]: for_clang(command)
        for command in json.loads((build / "compile_commands.json").read_text())
        if is_unity(command["file"]) or any(map(Path(command["file"]).is_relative_to, folders))
    }


def passes(database: str, file: str) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", "-p", database]
    command += [UNITY_CHECKS] * is_unity(file)
    result = subprocess.run([*command, file], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, nargs="+", help="of two with a file, the first counts")
    parser.add_argument("--only", default="", help="a pattern that a file's path must contain")
    arguments = parser.parse_args()
    commands: dict[str, Command] = {}
    for build in arguments.builds:
        commands = own_commands(build) | commands
    # The slowest first, so that no core waits for them at the end.
    files = sorted(filter(re.compile(arguments.only).search, commands), key=is_unity, reverse=True)
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        results = list(pool.map(lambda file: passes(database, file), files))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
