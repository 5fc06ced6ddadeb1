"""Runs clang-tidy on each of the project's C++ files in a build's compilation database."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC_ONLY_OPTION = "-mstringop-strategy=libcall"


def own_commands(build: Path) -> dict[str, dict[str, str]]:
    """One command per file. Of a kernel's CPU levels the last is kept, which has the most code."""
    commands = json.loads((build / "compile_commands.json").read_text())
    folders = [ROOT / name for name in ("src", "tests", "examples")]
    return {
        command["file"]: command
        for command in commands
        if command["file"].endswith(".cc")
        and any(map(Path(command["file"]).is_relative_to, folders))
    }


def main() -> int:
    commands = own_commands(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        text = json.dumps(list(commands.values())).replace(GCC_ONLY_OPTION, "")
        Path(database, "compile_commands.json").write_text(text)

        def passes(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "-p", database, file]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        results = list(pool.map(passes, sys.argv[2:] or commands))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
