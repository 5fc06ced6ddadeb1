"""Every source is compiled by some build.

A fast kernel that no build compiles fails no other test, because a slower one takes its calls.
"""

import re
import sys
from pathlib import Path

from tests.builds.configure import ROOT, add_files, configure, needs_nvcc

NOT_SOURCES = (".h", ".cuh", "CMakeLists.txt")


def compiled_by(build):
    named = {Path(path) for line in build.commands() for path in re.findall(r" -c (\S+)", line)}
    unity_files = [path for path in named if path.parent.name == "Unity"]
    texts = [(build.folder / path).read_text() for path in unity_files]
    return named | {Path(path) for text in texts for path in re.findall(r'#include "(.*)"', text)}


@needs_nvcc
def test_every_source_is_compiled_by_some_build(tmp_path):
    sdk = add_files(
        tmp_path / "sdk",
        "bin/clang++",
        "include/cnnl.h",
        "include/aclnn/acl_meta.h",
        *(f"lib64/lib{name}.so" for name in ("cudart", "cublas", "cnrt", "cnnl")),
        *(f"lib64/lib{name}.so" for name in ("ascendcl", "nnopbase", "opapi")),
    )
    python = {"WITH_PYTHON": "ON", "WITH_TORCH": "ON", "Python_EXECUTABLE": sys.executable}
    builds = {
        "cpu": python,
        "nvidia": {"WITH_NVIDIA": "ON", "INFINI_OPS_CUDA_ARCHITECTURES": "80;90a"},
        "iluvatar": {"WITH_ILUVATAR": "ON", "COREX_ROOT": sdk},
        "cambricon": {"WITH_CAMBRICON": "ON", "NEUWARE_HOME": sdk},
        "ascend": {"WITH_ASCEND": "ON", "ASCEND_HOME_PATH": sdk},
    }
    compiled = set()
    for name, variables in builds.items():
        compiled |= compiled_by(configure(tmp_path / name, **{"WITH_NVIDIA": "OFF"} | variables))
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file()]
    sources = {path for path in files if not path.name.endswith(NOT_SOURCES)}
    assert len(sources) > 100
    assert sources - compiled == set()
