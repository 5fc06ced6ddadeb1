"""A vendor's build option finds its SDK, or says what is missing."""

import re

import pytest

from tests.builds.configure import add_files, add_program, configure

# The option, the variable that names the SDK, its compiler, and the libraries that are linked.
CUDA_LIKE = [
    ("WITH_ILUVATAR", "COREX_ROOT", "bin/clang++", ["cudart", "cublas"]),
    ("WITH_METAX", "MACA_PATH", "mxgpu_llvm/bin/mxcc", ["mcruntime", "mcblas"]),
    ("WITH_MOORE", "MUSA_ROOT", "bin/mcc", ["musart", "musa", "mublas"]),
    ("WITH_HYGON", "DTK_ROOT", "cuda/bin/nvcc", ["cudart", "cublas"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "variable", "compiler", "libraries"), CUDA_LIKE)
def test_finding_the_sdk(tmp_path, option, variable, compiler, libraries):
    sdk = tmp_path / "sdk"
    variables = {option: "ON", variable: sdk, "WITH_CPU": "OFF", "WITH_NVIDIA": "OFF"}

    build = configure(tmp_path / "build", **variables)
    assert not build.succeeded
    assert f"found no {compiler} in {sdk}. Set {variable}" in build.messages

    add_files(sdk, compiler)
    build = configure(build.folder, **variables)
    assert not build.succeeded
    assert f"has no library {libraries[0]}" in build.messages

    toolkit = sdk / "cuda" if option == "WITH_HYGON" else sdk
    add_files(toolkit, *(f"lib64/lib{library}.so" for library in libraries))
    build = configure(build.folder, **variables)
    assert (build.succeeded, build.messages) == (True, "")
    assert any(str(sdk / compiler) in command for command in build.commands())


@pytest.mark.parametrize(
    ("option", "variable"),
    [("WITH_CAMBRICON", "NEUWARE_HOME"), ("WITH_ASCEND", "ASCEND_HOME_PATH")],
)
def test_a_missing_sdk_is_named(option, variable, tmp_path):
    build = configure(tmp_path / "build", WITH_NVIDIA="OFF", **{option: "ON", variable: tmp_path})
    assert f"in {tmp_path}. Set {variable} to its folder" in build.messages


def test_old_moore_threads_architectures_are_refused(tmp_path):
    build = configure(tmp_path, WITH_NVIDIA="OFF", WITH_MOORE="ON", MOORE_ARCH=22)
    assert not build.succeeded
    assert "MOORE_ARCH must be 31 or later, got 22" in build.messages


@pytest.mark.slow
@pytest.mark.parametrize(("agents", "expected"), [("Name: gfx928", "gfx928"), ("", "gfx936")])
def test_hygon_builds_for_the_card_that_is_there(tmp_path, agents, expected):
    sdk = add_files(
        tmp_path / "sdk", "cuda/bin/nvcc", "cuda/lib64/libcudart.so", "cuda/lib64/libcublas.so"
    )
    add_program(sdk / "bin/rocminfo", f"echo '{agents}'")
    build = configure(tmp_path / "build", WITH_NVIDIA="OFF", WITH_HYGON="ON", DTK_ROOT=sdk)
    assert set(re.findall(r"-arch=(gfx\w+)", " ".join(build.commands()))) == {expected}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("present", "linked"),
    [(["opapi"], {"opapi"}), (["opapi", "opapi_math", "opapi_nn"], {"opapi_math", "opapi_nn"})],
)
def test_ascend_never_mixes_its_old_library_with_the_new_ones(tmp_path, present, linked):
    libraries = (f"lib64/lib{name}.so" for name in ("ascendcl", "nnopbase", *present))
    sdk = add_files(tmp_path / "sdk", "include/aclnn/acl_meta.h", *libraries)
    build = configure(tmp_path / "build", WITH_NVIDIA="OFF", WITH_ASCEND="ON", ASCEND_HOME_PATH=sdk)
    assert set(re.findall(r"(?:-l|lib)(opapi\w*)", " ".join(build.commands()))) == linked
