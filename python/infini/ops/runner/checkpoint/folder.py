"""A checkpoint in the Hugging Face layout. It is only ever read as data: no pickle, no code."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import Shapes
from infini.ops.runner.checkpoint.text import TOKENIZER_FILES, Text, TokenizerText
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ELEMENTS_PER_READ = 4 << 20


@dataclass(frozen=True)
class _Stored:
    file: Path
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str


def _read_header(file: Path) -> dict[str, _Stored]:
    """safetensors checks the file. It hides the offsets, and would parse again for every piece."""
    if not file.is_file():
        raise RunnerError(f"{file} is missing")
    try:
        with safe_open(file, framework="numpy") as checked, file.open("rb") as stream:
            names = checked.keys()
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except (SafetensorError, OSError) as error:
        raise RunnerError(f"{file} is truncated or not a safetensors file ({error})") from error
    return {
        name: _Stored(file, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in zip(names, map(header.get, names), strict=True)
    }


class Checkpoint:
    """A `Source` in a folder or on the hub. Weights are fetched last, once all else is accepted."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._files = ModelFiles(
            model, ["config.json", "generation_config.json", _INDEX_FILE, *TOKENIZER_FILES]
        )
        self._folder = self._files.folder
        config = Settings.read(self._folder / "config.json")
        # Checkpoints from before that file have their advice in the config.
        advice_file = self._folder / "generation_config.json"
        advice = Settings.read(advice_file) if advice_file.exists() else config
        self.config = config
        self.generation = GenerationConfig.parse(advice, config)

    def text(self) -> Text:
        return TokenizerText(self._folder)

    def dtype(self) -> str:
        matrices = [stored for stored in self._tensors.values() if len(stored.shape) == 2]
        dtypes = {_DTYPES.get(stored.dtype, "float32") for stored in matrices}
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def has(self, name: str) -> bool:
        return name in self._tensors

    def check(self, expected: Shapes) -> None:
        for name, shape in expected.items():
            stored = self._tensors.get(name)
            if stored is None:
                raise RunnerError(f"{self._folder} lacks {name}, which config.json calls for")
            if stored.dtype not in _DTYPES:
                raise RunnerError(
                    f"{stored.file}: {name} must be F32, F16 or BF16, got {stored.dtype}"
                )
            if stored.shape != shape:
                raise RunnerError(
                    f"{stored.file}: {name} must have shape {list(shape)} to match config.json, "
                    f"got {list(stored.shape)}"
                )
        for name, stored in self._tensors.items():
            # Old checkpoints saved the rotary frequencies, which follow from the config.
            if name not in expected and not name.endswith("rotary_emb.inv_freq"):
                raise RunnerError(
                    f"{stored.file} holds {name}, which config.json does not call for"
                )

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        # The file is mapped anew for each piece. Pages of a mapping count as this process's memory
        # for as long as it lasts, so keeping it would double the peak.
        stored = self._tensors[name]
        rows, *columns = part
        step = max(1, _ELEMENTS_PER_READ // math.prod(stored.shape[1:]))
        for first in range(0, len(out), step):
            piece = out[first : first + step]
            start = (rows.start or 0) + first
            mapped = np.memmap(
                stored.file, _DTYPES[stored.dtype], "c", stored.offset_bytes, stored.shape
            )
            arrays.write(piece, mapped[start : start + len(piece), *columns])

    @cached_property
    def _tensors(self) -> dict[str, _Stored]:
        paths = [self._files.fetch(name) for name in self._weight_files()]
        if paths == [self._folder / _SINGLE_FILE] and not paths[0].exists():
            raise RunnerError(
                f"{self._model} has neither {_SINGLE_FILE} nor {_INDEX_FILE} "
                "(pickled .bin and .pth weights are never loaded)"
            )
        tensors: dict[str, _Stored] = {}
        for path in paths:
            for name, stored in _read_header(path).items():
                if name in tensors:
                    raise RunnerError(f"{name} is in both {tensors[name].file} and {path}")
                tensors[name] = stored
        return tensors

    def _weight_files(self) -> list[str]:
        if (self._folder / _SINGLE_FILE).exists() or not (self._folder / _INDEX_FILE).exists():
            return [_SINGLE_FILE]
        weight_map = Settings.read(self._folder / _INDEX_FILE).section("weight_map")
        for tensor, name in weight_map.values.items():
            path = PurePosixPath(str(name))
            if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
                raise weight_map.error(tensor, "a .safetensors file inside the model's folder")
        return sorted(set(weight_map.values.values()))
