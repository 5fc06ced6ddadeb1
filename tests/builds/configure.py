"""Configures builds for real, with empty files standing in for the SDKs that are not here."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@dataclasses.dataclass
class Build:
    folder: Path
    succeeded: bool
    messages: str  # CMake's warnings and errors, on one line.

    def commands(self):
        """What building it would run."""
        assert self.succeeded, self.messages
        command = ["ninja", "-C", self.folder, "-t", "commands", "all"]
        return subprocess.check_output(command, text=True).splitlines()


def configure(folder, **variables):
    options = [f"-D{name}={value}" for name, value in variables.items()]
    command = ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return Build(folder, result.returncode == 0, " ".join(result.stderr.split()))


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def add_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path
