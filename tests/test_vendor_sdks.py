"""A vendor's build option finds its SDK, or says what is missing."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The option, the variable that names the SDK, its compiler, and the libraries that are linked.
VENDORS = [
    ("WITH_ILUVATAR", "COREX_ROOT", "bin/clang++", ["cudart", "cublas"]),
    ("WITH_METAX", "MACA_PATH", "mxgpu_llvm/bin/mxcc", ["mcruntime", "mcblas"]),
    ("WITH_MOORE", "MUSA_ROOT", "bin/mcc", ["musart", "musa", "mublas"]),
    ("WITH_HYGON", "DTK_ROOT", "cuda/bin/nvcc", ["cudart", "cublas"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "variable", "compiler", "libraries"), VENDORS)
def test_finding_the_sdk(tmp_path, option, variable, compiler, libraries):
    sdk, build = tmp_path / "sdk", tmp_path / "build"

    def configure():
        options = [f"-D{option}=ON", f"-D{variable}={sdk}", "-DWITH_CPU=OFF", "-DWITH_NVIDIA=OFF"]
        command = [shutil.which("cmake"), "-S", ROOT, "-B", build, "-G", "Ninja", *options]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, " ".join(result.stderr.split())

    def add_file(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    status, message = configure()
    assert status != 0
    assert f"found no {compiler} in {sdk}. Set {variable}" in message

    add_file(sdk / compiler)
    status, message = configure()
    assert status != 0
    assert f"has no library {libraries[0]}" in message

    for library in libraries:
        add_file(sdk / ("cuda" if option == "WITH_HYGON" else "") / "lib64" / f"lib{library}.so")
    assert configure() == (0, "")
    assert str(sdk / compiler) in (build / "build.ninja").read_text()
