"""Ways to alter a checkpoint, and the settings of the runner's property tests."""

import json
import os

from hypothesis import HealthCheck, settings
from safetensors.torch import load, save_file

from tests.support.tiny_models import save, tiny_model

INDEX = "model.safetensors.index.json"


def examples(count):
    """Runs a property on `count` fixed examples, or on `PROPERTY_EXAMPLES` fresh ones."""
    wanted = os.environ.get("PROPERTY_EXAMPLES")
    return settings(
        max_examples=int(wanted or count),
        derandomize=not wanted,
        print_blob=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def edit(path, *, remove=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in remove}))


def edit_weights(folder, change):
    tensors = load((folder / "model.safetensors").read_bytes())
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder):
    (folder / "model.safetensors").unlink()
    save(tiny_model("llama3"), folder, max_shard_size="500KB")
    return sorted(folder.glob("*.safetensors"))
