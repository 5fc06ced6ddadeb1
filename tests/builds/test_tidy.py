"""`make lint` passes over a source only if nothing that clang-tidy read for it has changed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.builds.configure import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("clang-tidy"), reason="needs clang-tidy")


class Checkout:
    """Two sources, of which one includes a header through another."""

    def __init__(self, root):
        self.root = root
        for folder in ("scripts", "src", "build"):
            (root / folder).mkdir(parents=True)
        for name in ("scripts/tidy.py", "scripts/tidy_records.py", ".clang-tidy"):
            shutil.copy(ROOT / name, root / name)
        (root / "src/inner.h").write_text("class Fine {};\n")
        (root / "src/outer.h").write_text('#include "inner.h"\n')
        (root / "src/user.cc").write_text('#include "outer.h"\n')
        (root / "src/other.cc").write_text("#ifdef FAULTY\nclass not_fine {};\n#endif\n")
        self.set_options("")

    def set_options(self, options):
        commands = [
            {"directory": str(self.root), "file": str(file), "command": f"c++ {options} -c {file}"}
            for file in self.root.glob("src/*.cc")
        ]
        (self.root / "build/compile_commands.json").write_text(json.dumps(commands))

    def lint(self, *options):
        """The number of files that were read, and of those with findings."""
        command = [sys.executable, "scripts/tidy.py", "build", *options]
        environment = os.environ | {"XDG_CACHE_HOME": str(self.root.parent / "cache")}
        result = subprocess.run(
            command, cwd=self.root, env=environment, stdout=subprocess.PIPE, text=True, check=False
        )
        read, _, faulty = (int(w) for w in result.stdout.splitlines()[-1].split() if w.isdigit())
        assert result.returncode == (faulty > 0)
        return read, faulty


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path / "first")
    assert checkout.lint() == (2, 0)
    return checkout


def test_nothing_is_read_twice_unless_asked(checkout, tmp_path):
    assert checkout.lint() == (0, 0)
    assert Checkout(tmp_path / "another").lint() == (0, 0)
    assert checkout.lint("--all") == (2, 0)


def test_a_changed_header_fails_its_users_until_it_is_mended(checkout):
    (checkout.root / "src/inner.h").write_text("class not_fine {};\n")
    assert [checkout.lint(), checkout.lint()] == [(1, 1), (1, 1)]
    (checkout.root / "src/inner.h").write_text("class FineAgain {};\n")
    assert checkout.lint() == (1, 0)


def test_a_removed_header_fails_its_users(checkout):
    (checkout.root / "src/inner.h").unlink()
    assert checkout.lint() == (1, 1)


def test_other_options_or_checks_are_a_change(checkout):
    with (checkout.root / ".clang-tidy").open("a") as checks:
        checks.write("FormatStyle: none\n")
    assert checkout.lint() == (2, 0)
    checkout.set_options("-DFAULTY")
    assert checkout.lint() == (2, 1)
