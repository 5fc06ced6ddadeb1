"""What an operator's header must keep to, where the compiler cannot tell."""

import re
import subprocess
from pathlib import Path

import pytest

from infini.ops import _declarations

ROOT = Path(__file__).parents[1]


def header(name):
    return (ROOT / f"include/infini/ops/{name}.h").read_text()


def members_of_args(text):
    body = re.search(r"struct Args \{(.*?)\n  \};", re.sub(r"//.*", "", text), re.DOTALL)[1]
    return re.findall(r"(\w+)\s*(?:=[^,;]*)?[,;]", re.sub(r"<.*>|\{.*?\}", "", body))


@pytest.mark.parametrize(
    "name", [name for name in _declarations.native() if "struct Args" in header(name)]
)
def test_args_has_the_first_schemas_names_in_its_order(name):
    """They bind by position, so two members of one type could trade places unnoticed."""
    parameters = _declarations.native()[name].schemas[0].parameters
    assert members_of_args(header(name)) == [parameter.name for parameter in parameters]


def configure(folder, text):
    """Runs the build's search on a tree whose only header is `relu.h`, with this text."""
    (folder / "include/infini/ops").mkdir(parents=True)
    (folder / "include/infini/ops/relu.h").write_text(text)
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(headers LANGUAGES NONE)\n"
        f'include("{ROOT}/cmake/OperatorHeaders.cmake")\n'
    )
    command = ["cmake", "-S", folder, "-B", folder / "build"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_build_finds_a_docstring(tmp_path):
    assert configure(tmp_path, header("relu")).returncode == 0
    assert "NaN stays NaN" in (tmp_path / "build/generated/operator_docs.inc").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\nstruct Relu", "\n\nstruct Relu", "relu.h has no docstring"),
        ("///", "//", "relu.h has no docstring"),
        ("Relu : Operator", "Relu final : public Operator", "relu.h has no docstring"),
        ('"relu(', '"rectify(', "relu.h must declare one operator, named relu"),
        ("#pragma once", header("silu"), "relu.h must declare one operator, named relu"),
    ],
    ids=["blank line", "plain comment", "other base", "other name", "two operators"],
)
def test_a_header_that_the_build_would_miss_is_an_error(old, new, message, tmp_path):
    result = configure(tmp_path, header("relu").replace(old, new))
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())
