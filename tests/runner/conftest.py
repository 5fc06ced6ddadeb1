"""A small checkpoint to alter, and `generate` run on it in this process."""

import shutil
import signal

import pytest

from infini.ops._commands import main
from tests.support.tiny_models import save, tiny_model


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return save(tiny_model("llama3"), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "mon modèle 模型")


@pytest.fixture
def generate(capfd):
    def run(model, *flags):
        capfd.readouterr()
        status = main(["generate", "--model", str(model), "--max-tokens", "24", *flags])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def assert_same(generate, original):
    def check(folder, *flags):
        status, out, err = generate(folder, *flags)
        assert status == 0, err
        assert out.strip()
        assert out == generate(original)[1]

    return check


@pytest.fixture
def assert_refused(generate):
    def check(folder, *words, flags=()):
        status, out, err = generate(folder, *flags)
        assert (status, out) == (1, "")
        assert err.startswith("error: ")
        assert err.count("\n") == 1
        for word in words:
            assert word in err

    return check


@pytest.fixture
def children_take_ctrl_c():
    """A shell's background job ignores SIGINT, and so would the processes that it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
