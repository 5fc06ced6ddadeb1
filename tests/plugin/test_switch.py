"""Until the user asks, we change nothing. What we cannot serve is refused by name."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from infini import ops
from infini.ops import vllm as plugin

ENTRY_POINTS = """
import sys
from importlib import metadata

groups = ["vllm.platform_plugins", "vllm.general_plugins"]
print([metadata.entry_points(group=group)["infiniops"].load()() for group in groups])
print([name for name in sys.modules if name.startswith(("torch", "vllm", "infini.ops.vllm."))])
"""


@pytest.mark.parametrize("value", ["", "0"])
def test_the_entry_points_do_nothing_while_it_is_off(value):
    environment = os.environ | {"INFINI_OPS_VLLM": value}
    output = subprocess.check_output([sys.executable, "-c", ENTRY_POINTS], env=environment)
    assert output.decode().splitlines() == ["[None, None]", "[]"]


def test_another_value_is_an_error(monkeypatch):
    monkeypatch.setenv("INFINI_OPS_VLLM", "yes")
    with pytest.raises(ops.ArgumentError, match="INFINI_OPS_VLLM must be 0 or 1, got 'yes'"):
        plugin.register()


@pytest.mark.parametrize("version", ["0.25.1", "0.27.0", "0.260.0"])
def test_another_version_is_refused(monkeypatch, version):
    monkeypatch.setenv("INFINI_OPS_VLLM", "1")
    monkeypatch.setattr(metadata, "version", {"vllm": version}.get)
    with pytest.raises(ops.UnsupportedError, match=f"needs vLLM 0.26, got {version}"):
        plugin.register()


def unmet_requirements(package, seen=None):
    """Those of `package`, and of all that it requires, that this environment does not meet."""
    seen = set() if seen is None else seen
    for requirement in map(Requirement, metadata.requires(package) or []):
        is_needed = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if is_needed and requirement not in seen:
            seen.add(requirement)
            if metadata.version(requirement.name) not in requirement.specifier:
                yield f"{package} needs {requirement}"
            yield from unmet_requirements(requirement.name, seen)


def test_the_versions_that_vllm_chose_meet_our_requirements():
    assert metadata.requires("infiniops")
    assert not list(unmet_requirements("infiniops"))
