"""A backend that is absent or was built for another torch, in a copy of the package."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from infini import ops

PROBE = """
import numpy as np
from infini import ops

x, out = np.array([-3, 4], np.float32), np.zeros(2, np.float32)
ops.add(x, x, out)
assert out.tolist() == [-6, 8]
print("imported torch:", sys.modules.get("torch") is not None)
print("slots:", ops.Abs.active_implementation_indices("cpu"))
try:
    ops.abs(x, out)
    print("abs:", out.tolist())
except ops.UnsupportedError as error:
    print(error)
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "infini" / "ops"
    shutil.copytree(Path(ops.__file__).parent, copy)
    return copy


def python(package, *arguments):
    environment = os.environ | {"PYTHONPATH": str(package.parents[1])}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def probe(package, prelude=""):
    return python(package, "-c", f"import sys\n{prelude}\n{textwrap.dedent(PROBE)}")


def set_version(package, line):
    record = package / "lib" / "torch_backend.txt"
    record.write_text(record.read_text().replace(f"version={torch.__version__}\n", line))


def test_the_backend_loads_on_first_need(package):
    assert probe(package) == "imported torch: False\nslots: [8]\nabs: [3.0, 4.0]\n"


def test_not_built(package):
    set_version(package, "")
    output = probe(package)
    assert "slots: []" in output
    assert "is not built; with torch installed, run `python -m infini.ops build-torch`" in output


def test_without_torch(package):
    output = probe(package, "sys.modules['torch'] = None")
    assert "slots: []" in output
    assert f"needs torch {torch.__version__}, which failed to import" in output


def test_with_another_torch(package):
    set_version(package, "version=1.2.3\n")
    output = probe(package)
    assert f"built for torch 1.2.3, but the one here is {torch.__version__}" in output
    assert "build-torch" in output


def test_info_reports_a_name_that_torch_lacks(package):
    record = package / "lib" / "torch_backend.txt"
    record.write_text(record.read_text().replace("missing=", "missing=fancy_op "))
    output = python(package, "-m", "infini.ops", "info")
    assert f"through torch {torch.__version__}, which lacks fancy_op" in output


@pytest.mark.slow
def test_build_torch(package):
    set_version(package, "")
    (package / "lib" / "libinfiniops_torch.so").unlink()
    (package / "torch_ops_metadata.json").unlink()
    assert f"Built for torch {torch.__version__}" in python(
        package, "-m", "infini.ops", "build-torch"
    )
    assert "abs: [3.0, 4.0]" in probe(package)
    assert (package / "torch_ops_metadata.json").exists()
