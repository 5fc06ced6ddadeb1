"""The runner's folders are layers, and a family is one file."""

import ast
import graphlib
import importlib
import json
import shutil
from pathlib import Path

import pytest

from infini.ops import runner
from infini.ops.runner import models
from infini.ops.runner.checkpoint import PRESETS, RandomWeights
from infini.ops.runner.devices import Ranks
from tests.support.tiny_models import RUNNER_FAMILIES

ROOT = Path(runner.__file__).parent
LAYERS = ["errors", "devices", "checkpoint", "quantization", "blocks", "models"]
LAYERS += ["sampler", "engine", "prefix_cache", "answer", "piped_prompt"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports(module):
    """The runner's modules that one imports, at its top or inside a function."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return {name.removeprefix(f"{runner.__name__}.") for name in names} & MODULES.keys()


def test_no_import_circles():
    graph = {module: imports(module) for module in MODULES}
    assert "devices.torch_arrays" in graph["devices"]
    graphlib.TopologicalSorter(graph).prepare()


def test_each_layer_imports_only_from_earlier_ones():
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    for module in MODULES:
        for imported in imports(module):
            assert layer(imported) <= layer(module), f"{module} imports {imported}"


def test_every_family_is_compared_with_transformers():
    compared = {model_type.removesuffix("_text") for model_type, _ in RUNNER_FAMILIES.values()}
    assert set(models.model_types()) == compared


def test_a_new_file_is_a_new_family(tmp_path, monkeypatch):
    shutil.copy(ROOT / "models/mistral.py", tmp_path / "novel.py")
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    (tmp_path / "config.json").write_text(
        json.dumps(PRESETS["llama-3-8b"] | {"model_type": "novel"})
    )
    model = models.build_model(RandomWeights(str(tmp_path)), Ranks())
    assert model.scope.config.values["sliding_window"] == 4096


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("arrays", ["Array", "NumpyArrays", "arrays_for"]),
        ("checkpoint", ["Checkpoint", "Source"]),
        ("config", ["Sampling"]),
        ("engine", ["Engine"]),
        ("errors", ["RunnerError"]),
        ("random_weights", ["PRESETS", "RandomWeights"]),
        ("ranks", ["Ranks", "choose_device", "join"]),
        ("weights", ["load_weights"]),
    ],
)
def test_the_names_that_set_up_an_engine(module, names):
    assert set(names) <= set(dir(importlib.import_module(f"{runner.__name__}.{module}")))
