"""What the package offers an editor, a reader and a profiler."""

import ast
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from infini import ops
from infini.ops import _core, _declarations
from infini.ops._commands import main

NATIVE = _declarations.native()


def test_importing_loads_no_framework():
    script = "import sys, infini.ops; infini.ops.add; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "jax", "cupy", "tokenizers"} & set(modules)


def test_a_star_import_does_not_hide_torch():
    namespace = {}
    exec("import torch, infini.ops.torch\nfrom infini.ops import *", namespace)
    assert namespace["torch"] is torch
    assert {"rms_norm", "RmsNorm", "check_errors", "ArgumentError"} <= namespace.keys()


def test_stubs_have_every_signature():
    stubs = ast.parse(Path(_core.__file__).with_name("_native.pyi").read_text()).body
    functions = [node for node in stubs if isinstance(node, ast.FunctionDef)]
    signatures = {(node.name, *(argument.arg for argument in node.args.args)) for node in functions}
    classes = {node.name for node in stubs if isinstance(node, ast.ClassDef)}
    for name, declaration in NATIVE.items():
        assert _declarations.class_name(name) in classes
        for schema in declaration.schemas:
            assert (name, *(parameter.name for parameter in schema.parameters)) in signatures


@pytest.mark.parametrize("name", sorted(NATIVE))
def test_help_shows_the_signature_and_the_description(name):
    text = pydoc.render_doc(getattr(ops, name), renderer=pydoc.plaintext)
    declaration = NATIVE[name]
    assert declaration.signatures()[0] in text
    assert len(declaration.comment.split()) > 3
    assert declaration.comment.replace("\\deprecated", "Deprecated:").splitlines()[0] in text


def test_calls_show_by_name_in_the_torch_profiler():
    x = torch.ones(4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with pytest.raises(ops.ArgumentError):
            ops.mul(x, x[:3], x)
        ops.relu(x.numpy(), x.numpy())
    ours = [event for event in profile.events() if event.name.startswith("infini::")]
    assert [(e.name, e.cpu_parent) for e in ours] == [("infini::mul", None), ("infini::relu", None)]


def test_info(device, capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"{_core.describe_device(device, 0)}; level {_core.active_level(device, 0)}" in out
    assert re.search(rf"native +{len(NATIVE)} operators", out)
