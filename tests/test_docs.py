"""Runs the code in the README, the guides and `examples/python`.

A comment on the line before a block changes how it is run: `<!-- fragment -->` leaves it out, and
`<!-- needs: a b -->` runs it only with `cuda`, `network` or the named modules.
"""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from infini import ops
from infini.ops import _declarations

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
LAUNCHERS = {
    "python -m infini.ops generate": [sys.executable],
    "python -m infini.ops info": [sys.executable],
    "infiniops generate": [sys.executable, "-m", "infini.ops"],
    "infiniops info": [sys.executable, "-m", "infini.ops"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone"],
}


@dataclass
class Block:
    page: Path
    line: int
    language: str
    code: str
    needs: list[str]

    def is_possible(self):
        return all(
            bool(ops.Add.active_implementation_indices("cuda"))
            if need == "cuda"
            else need == "network" or importlib.util.find_spec(need)
            for need in self.needs
        )


def blocks(language, pages=PAGES):
    for page in pages:
        text = page.read_text()
        for match in BLOCK.finditer(text):
            note = match[1] or ""
            if match[2] == language and note != "fragment":
                needs = note.split()[1:] if note.startswith("needs:") else []
                yield Block(page, text.count("\n", 0, match.start(3)), language, match[3], needs)


def case(value, name, group, marks=()):
    network = [pytest.mark.network] * any("network" in block.needs for block in group)
    return pytest.param(value, id=name, marks=[*marks, *network])


def python_pages():
    for page in PAGES:
        if group := [block for block in blocks("python", [page]) if block.is_possible()]:
            yield case(group, page.name, group)


def commands():
    for block in filter(Block.is_possible, blocks("sh")):
        for line in block.code.replace("\\\n", "").splitlines():
            for start, launcher in LAUNCHERS.items():
                if line.startswith(start):
                    command = launcher + shlex.split(line, comments=True)[1:]
                    yield case(command, line, [block], [pytest.mark.slow] * (start == "torchrun"))


@pytest.fixture(autouse=True)
def fresh_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    torch.set_default_device(None)


@pytest.mark.filterwarnings("ignore:.* is deprecated. Use:DeprecationWarning")
@pytest.mark.parametrize("group", list(python_pages()))
def test_python_blocks(group):
    namespace = {}
    for block in group:
        exec(compile("\n" * block.line + block.code, block.page, "exec"), namespace)


@pytest.mark.parametrize("command", list(commands()))
def test_commands(command):
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600).stdout


@pytest.mark.parametrize(
    "block",
    [case(b, f"{b.page.name}:{b.line}", [b]) for b in blocks("cpp") if "int main" in b.code],
)
def test_cpp_programs(block):
    prefix = Path(ops._core.__file__).parent
    Path("main.cc").write_text(block.code)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{prefix}/include"]
    link = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-linfiniops"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "main.cc", *link], check=True)
    subprocess.run(["./a.out"], check=True)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(
            path, id=path.name, marks=[pytest.mark.network] * ("SmolLM2" in path.read_text())
        )
        for path in sorted(ROOT.glob("examples/python/*.py"))
    ],
)
def test_python_examples(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


def test_every_deprecated_operator_has_a_notice_and_an_example():
    examples = "".join(block.code for block in blocks("python", [ROOT / "docs/migration.md"]))
    deprecated = [each for each in _declarations.native().values() if each.deprecation]
    assert deprecated
    for each in deprecated:
        assert re.fullmatch(r"Use `\w+`.* will keep working\.", each.deprecation)
        assert f"ops.{each.name}(" in examples
