"""Runs clang-tidy on the project's C++ files in the compilation databases of some builds.

It passes over a file that it has found clean, until that or one of its headers changes.
"""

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

from tidy_records import Records

ROOT = Path(__file__).resolve().parent.parent
CHECKS = ROOT / ".clang-tidy"
FOLDERS = [ROOT / name for name in ("include", "src", "tests", "examples")]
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
    return {
        command["file"]: for_clang(command)
        for command in json.loads((build / "compile_commands.json").read_text())
        if is_unity(command["file"]) or any(map(Path(command["file"]).is_relative_to, FOLDERS))
    }


def passes(database: str, file: str, records: Records, settings: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        make_rule = Path(folder, "rule.d")
        options = ["--quiet", f"--config-file={CHECKS}", "-p", database]
        options += [f"--extra-arg=-Wp,-MD,{make_rule}", *[UNITY_CHECKS] * is_unity(file)]
        result = subprocess.run(
            ["clang-tidy", *options, file], capture_output=True, text=True, check=False
        )
        if result.returncode == 0:
            records.note_clean(Path(file), settings, make_rule.read_text())
        else:
            print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, nargs="+", help="of two with a file, the first counts")
    parser.add_argument("--only", default="", help="a pattern that a file's path must contain")
    parser.add_argument("--all", action="store_true", help="read the unchanged files too")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    commands: dict[str, Command] = {}
    for build in arguments.builds:
        commands = own_commands(build) | commands
    # The slowest first, so that no core waits for them at the end.
    files = sorted(filter(re.compile(arguments.only).search, commands), key=is_unity, reverse=True)

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    records = Records(cache / "infiniops/tidy", ROOT)
    records.read_now(path for folder in FOLDERS for path in folder.rglob("*") if path.is_file())
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    common = version + CHECKS.read_text() + UNITY_CHECKS
    settings = {file: common + commands[file]["command"] for file in files}
    changed = [f for f in files if arguments.all or not records.is_clean(Path(f), settings[f])]

    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(arguments.jobs) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        results = pool.map(lambda f: passes(database, f, records, settings[f]), changed)
        faulty = list(results).count(False)
    print(f"clang-tidy read {len(changed)} of {len(files)} files, and {faulty} have findings")
    return 0 if files and not faulty else 1


if __name__ == "__main__":
    sys.exit(main())
