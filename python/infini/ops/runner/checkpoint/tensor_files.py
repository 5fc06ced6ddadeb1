"""Where each tensor of a safetensors checkpoint lies, in one file or in the shards of an index."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.errors import RunnerError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_INDEX_SUFFIX = ".safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str


def find_tensors(files: ModelFiles, config: Settings) -> dict[str, StoredTensor]:
    """Fetches the weights. The config may name their file, and one file comes before an index."""
    if config.has("transformers_weights"):
        name = _file_name(config, "transformers_weights", (".safetensors", _INDEX_SUFFIX))
        file = files.fetch(name)
        return _read_shards(files, file) if name.endswith(_INDEX_SUFFIX) else _read_header(file)
    single, index = files.folder / SINGLE_FILE, files.folder / INDEX_FILE
    # Shards that are already downloaded must load with no network.
    if not (index.exists() and any(files.folder.glob("**/*.safetensors"))):
        files.fetch(SINGLE_FILE)
    if single.exists():
        return _read_header(single)
    if index.exists():
        return _read_shards(files, index)
    raise RunnerError(
        f"{files.folder} has neither {SINGLE_FILE} nor {INDEX_FILE} "
        "(pickled .bin and .pth weights are never loaded)"
    )


def _file_name(settings: Settings, key: str, suffixes: tuple[str, ...]) -> str:
    name = settings.text(key) or ""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not name.endswith(suffixes):
        raise settings.error(key, "a .safetensors file inside the model's folder")
    return name


def _read_shards(files: ModelFiles, index: Path) -> dict[str, StoredTensor]:
    weight_map = Settings.read(index).section("weight_map")
    homes = {name: _file_name(weight_map, name, (".safetensors",)) for name in weight_map.values}
    if not homes:
        raise RunnerError(f"{index} names no tensor in its weight_map")
    shards = {shard: _read_header(files.fetch(shard)) for shard in sorted(set(homes.values()))}
    # Of a tensor's copies, the one that the index names is used, or else the last.
    tensors = {name: stored for shard in shards.values() for name, stored in shard.items()}
    return tensors | {
        name: shards[home][name] for name, home in homes.items() if name in shards[home]
    }


def _read_header(file: Path) -> dict[str, StoredTensor]:
    """safetensors checks the file. It hides the offsets, and would parse again for every piece."""
    if not file.is_file():
        raise RunnerError(f"{file} is missing")
    with file.open("rb") as stream:
        try:
            with safe_open(file, framework="numpy") as checked:
                names = checked.keys()
        except SafetensorError as error:
            raise RunnerError(f"{file} is truncated or not a safetensors file ({error})") from error
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    return {
        name: StoredTensor(
            file, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
        )
        for name, entry in zip(names, map(header.get, names), strict=True)
    }
