"""A vendor's build option finds its SDK, or says what is missing."""

import pytest

from tests.builds.configure import add_files, configure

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
