"""A checkpoint in the Hugging Face layout. It is only ever read as data: no pickle, no code."""

import math
from functools import cached_property

import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
import numpy as np

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, Shapes
from infini.ops.runner.checkpoint.tensor_files import INDEX_FILE, StoredTensor, find_tensors
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.checkpoint.tokenizer import TOKENIZER_FILES, TokenizerText
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

_STORED_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ELEMENTS_PER_READ = 4 << 20


class Checkpoint:
    """A `Source` in a folder or on the hub. Weights are fetched last, once all else is accepted."""

    def __init__(self, model: str) -> None:
        self._files = ModelFiles(
            model, ["config.json", "generation_config.json", INDEX_FILE, *TOKENIZER_FILES]
        )
        self._folder = self._files.folder
        self.config = Settings.read(self._folder / "config.json")
        self.config.require(configuration_files=None)  # It would name another config to read.
        # Checkpoints from before that file have their advice in the config.
        advice_file = self._folder / "generation_config.json"
        advice = Settings.read(advice_file) if advice_file.exists() else self.config
        self.generation = GenerationConfig.parse(advice, self.config)

    def text(self) -> Text:
        return TokenizerText(self._files, self.config)

    def dtype(self) -> str:
        declared = self.config.values.get("dtype") or self.config.values.get("torch_dtype")
        if declared in DTYPES:
            return str(declared)
        matrices = [stored for stored in self._tensors.values() if len(stored.shape) == 2]
        dtypes = {_STORED_DTYPES.get(stored.dtype) for stored in matrices}
        return next((dtype for dtype in DTYPES if dtypes == {dtype}), "float32")

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def check(self, expected: Shapes) -> None:
        shapes = {self._stored_name(name): shape for name, shape in expected.items()}
        for name, shape in shapes.items():
            stored = self._tensors.get(name)
            if stored is None:
                raise RunnerError(f"{self._folder} lacks {name}, which config.json calls for")
            if stored.dtype not in _STORED_DTYPES:
                raise RunnerError(
                    f"{stored.file}: {name} must be {' or '.join(_STORED_DTYPES)}, "
                    f"got {stored.dtype}"
                )
            if stored.shape != shape:
                raise RunnerError(
                    f"{stored.file}: {name} must have shape {list(shape)} to match config.json, "
                    f"got {list(stored.shape)}"
                )
        for name, stored in self._tensors.items():
            # Old checkpoints saved the rotary frequencies, which follow from the config.
            if name not in shapes and not name.endswith("rotary_emb.inv_freq"):
                raise RunnerError(
                    f"{stored.file} holds {name}, which config.json does not call for"
                )

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        # The file is mapped anew for each piece. Pages of a mapping count as this process's memory
        # for as long as it lasts, so keeping it would double the peak.
        stored = self._tensors[self._stored_name(name)]
        rows, *columns = part
        step = max(1, _ELEMENTS_PER_READ // math.prod(stored.shape[1:]))
        for first in range(0, len(out), step):
            piece = out[first : first + step]
            start = (rows.start or 0) + first
            mapped = np.memmap(
                stored.file, _STORED_DTYPES[stored.dtype], "c", stored.offset_bytes, stored.shape
            )
            index = (slice(start, start + len(piece)), *columns)
            arrays.write(piece, mapped[index])

    def _stored_name(self, name: str) -> str:
        """A model saved without its head lacks the prefix `model.`, and a wrapped one adds it."""
        spellings = name, name.removeprefix("model."), f"model.{name}"
        return next((spelling for spelling in spellings if spelling in self._tensors), name)

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        return find_tensors(self._files, self.config)
