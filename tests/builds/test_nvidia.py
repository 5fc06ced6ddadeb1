"""When the NVIDIA kernels are built, and for which architectures."""

import re

import pytest

from tests.builds.configure import add_program, configure, needs_nvcc

pytestmark = pytest.mark.slow


def nvidia_smi(folder, capability):
    script = f'[ "$1" = -L ] && echo "GPU 0: A card" || echo {capability}'
    return add_program(folder / "nvidia-smi", script)


def architectures(build):
    return set(re.findall(r"code=sm_(\w+)", " ".join(build.commands())))


@pytest.mark.parametrize(
    ("capability", "release", "cause"),
    [
        ("7.5", "12.4", "its GPU is older than Ampere"),
        ("8.6", "11.8", "its nvcc 11.8 is older than 12"),
        ("9.0", "12.2", "its nvcc 12.2 is older than 12.4"),
        ("12.0", "12.4", "its nvcc 12.4 is too old for sm_120"),
    ],
)
def test_what_cannot_be_served_gives_the_cpu_build_and_a_warning(
    tmp_path, capability, release, cause
):
    script = f'[ "$1" = --version ] && echo "release {release}," || echo sm_75 sm_80 sm_86 sm_90'
    nvcc = add_program(tmp_path / "nvcc", script)
    build = configure(tmp_path / "build", NVCC=nvcc, NVIDIA_SMI=nvidia_smi(tmp_path, capability))
    assert f"Building without this machine's NVIDIA GPU, because {cause}" in build.messages
    assert architectures(build) == set()


@needs_nvcc
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"89"}),
        ({"CMAKE_CUDA_ARCHITECTURES": "native"}, {"89"}),
        ({"CMAKE_CUDA_ARCHITECTURES": "86-real;90"}, {"86", "90a"}),
        ({"CMAKE_CUDA_ARCHITECTURES": "86", "INFINI_OPS_CUDA_ARCHITECTURES": "80"}, {"80"}),
    ],
    ids=str,
)
def test_architectures(tmp_path, variables, expected):
    build = configure(tmp_path / "build", NVIDIA_SMI=nvidia_smi(tmp_path, "8.9"), **variables)
    assert architectures(build) == expected
