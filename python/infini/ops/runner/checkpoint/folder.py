"""A checkpoint in the Hugging Face layout. It is only ever read as data: no pickle, no code."""

import math
from functools import cached_property
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, FLOATS, Expectations
from infini.ops.runner.checkpoint.tensor_files import INDEX_FILE, StoredTensor, find_tensors
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.checkpoint.tokenizer import TOKENIZER_FILES, TokenizerText
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

_STORED_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
_MODELOPT_FILE = "hf_quant_config.json"
# Old checkpoints saved the rotary frequencies, which follow from the config.
_UNUSED = ("rotary_emb.inv_freq",)
# Activations and the KV cache are never quantized here, so their scales are not needed.
_UNUSED_IF_QUANTIZED = tuple(
    f".{operand}_{parameter}"
    for operand in ("input", "output", "activation", "q", "k", "v", "kv")
    for parameter in ("scale", "global_scale", "zero_point")
)
_ELEMENTS_PER_READ = 4 << 20


class Checkpoint:
    """A `Source` in a folder or on the hub. Weights are fetched last, once all else is accepted."""

    def __init__(self, model: str) -> None:
        configs = ["config.json", "generation_config.json", _MODELOPT_FILE]
        self._files = ModelFiles(model, [*configs, INDEX_FILE, *TOKENIZER_FILES])
        self._folder = self._files.folder
        self.config = Settings.read(self._folder / "config.json")
        self.config.require(configuration_files=None)  # It would name another config to read.
        # Checkpoints from before that file have their advice in the config.
        advice_file = self._folder / "generation_config.json"
        advice = Settings.read(advice_file) if advice_file.exists() else self.config
        self.generation = GenerationConfig.parse(advice, self.config)
        self.quantization = self._find_quantization()

    def text(self) -> Text:
        return TokenizerText(self._files, self.config)

    def dtype(self) -> str:
        declared = self.config.values.get("dtype") or self.config.values.get("torch_dtype")
        if declared in DTYPES:
            return str(declared)
        dtypes = {
            _STORED_DTYPES[stored.dtype]
            for name, stored in self._tensors.items()
            if name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype in FLOATS
        }
        return next((dtype for dtype in DTYPES if dtypes == {dtype}), "float32")

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def check(self, expected: Expectations) -> None:
        expected = {self._stored_name(name): each for name, each in expected.items()}
        for name, each in expected.items():
            if each is None:
                continue
            shape, dtypes, other_shapes = each
            stored = self._tensors.get(name)
            if stored is None:
                raise RunnerError(f"{self._folder} lacks {name}, which config.json calls for")
            if stored.dtype not in dtypes:
                raise RunnerError(
                    f"{stored.file}: {name} must be {' or '.join(dtypes)}, got {stored.dtype}"
                )
            if stored.shape != shape and stored.shape not in other_shapes:
                raise RunnerError(
                    f"{stored.file}: {name} must have shape {list(shape)} to match config.json, "
                    f"got {list(stored.shape)}"
                )
        unused = _UNUSED + (_UNUSED_IF_QUANTIZED if self.quantization.values else ())
        for name, stored in self._tensors.items():
            if name not in expected and not name.endswith(unused):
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
            index = (slice(start, start + len(piece)), *columns)
            arrays.write(piece, self.map(name)[index])

    def map(self, name: str) -> NDArray[Any]:
        stored = self._tensors[self._stored_name(name)]
        dtype = _STORED_DTYPES[stored.dtype]
        file = str(stored.file)  # NumPy would resolve a `Path` anew for each of many small tensors.
        mapped = np.memmap(file, dtype, "c", stored.offset_bytes, math.prod(stored.shape))
        return np.asarray(mapped).reshape(stored.shape)

    def _find_quantization(self) -> Settings:
        if (settings := self.config.section("quantization_config")).values:
            return settings
        # compressed-tensors' first name for the section, which sparse float models have too.
        if (settings := self.config.section("compression_config")).has("config_groups"):
            return settings
        return Settings.read(self._folder / _MODELOPT_FILE, optional=True)

    def _stored_name(self, name: str) -> str:
        """A model saved without its head lacks the prefix `model.`, and a wrapped one adds it."""
        spellings = name, name.removeprefix("model."), f"model.{name}"
        return next((spelling for spelling in spellings if spelling in self._tensors), name)

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        return find_tensors(self._files, self.config)
