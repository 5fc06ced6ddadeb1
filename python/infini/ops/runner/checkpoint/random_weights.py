"""A model of a given shape with random weights, for measuring speed with no download."""

import functools
import math
import os
import zlib
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.presets import PRESETS
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, Expectations
from infini.ops.runner.checkpoint.text import Detokenizer, Prompt, Text, messages_of
from infini.ops.runner.checkpoint.text_part import text_config
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

_MXFP4_SCALE = 120  # 2^-7, which makes random codes about as large as the floats.


class _NumberedDetokenizer:
    def __call__(self, token: int) -> str:
        return f"{token} "

    def finish(self) -> str:
        return ""


class _NumberedText(Text):
    """Stands in for a tokenizer: a prompt is its bytes, and tokens print as their ids."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode_batch(self, prompts: Sequence[Prompt], *, chat: bool) -> list[list[int]]:
        texts = ("".join(each["content"] for each in messages_of(prompt)) for prompt in prompts)
        encoded = (text.encode(errors="replace") for text in texts)
        return [[byte % self._vocab_size for byte in data] for data in encoded]

    def decoder(self, prompt: Sequence[int] = (), spelled: Set[int] = frozenset()) -> Detokenizer:
        return _NumberedDetokenizer()


def _draw_bytes(size: int, *, are_scales: bool) -> NDArray[np.uint8]:
    if are_scales:
        return np.full(size, _MXFP4_SCALE, np.uint8)
    return np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)


class RandomWeights:
    """A `Source` made from the name of a preset or the path of a `config.json`."""

    generation = GenerationConfig()

    def __init__(self, shape: str) -> None:
        path = Path(os.path.expanduser(shape))
        if shape in PRESETS:
            self.config = Settings(shape, PRESETS[shape])
        elif path.exists():
            self.config = text_config(
                Settings.read(path / "config.json" if path.is_dir() else path)
            )
        else:
            presets = ", ".join(PRESETS)
            raise RunnerError(f"--random-weights must be {presets} or a config.json, got {shape!r}")
        self.quantization = self.config.section("quantization_config")
        self._has_mxfp4 = self.quantization.values.get("quant_method") == "mxfp4"
        if self.config.has("quantization_config") and not self._has_mxfp4:
            raise self.config.error(
                "quantization_config",
                "absent for random weights, which --quantize quantizes, or MXFP4's",
            )
        self._expected: Expectations = {}
        self._draw_bytes = functools.cache(_draw_bytes)  # Four: codes and scales of two stacks.

    def text(self) -> Text:
        return _NumberedText(self.config.count("vocab_size", 256))

    def dtype(self) -> str:
        key = "dtype" if self.config.has("dtype") else "torch_dtype"
        return self.config.choice(key, DTYPES, "bfloat16")

    def has(self, name: str) -> bool:
        return self._has_mxfp4 and name.endswith(("_blocks", "_scales"))

    def check(self, expected: Expectations) -> None:
        self._expected = expected

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        seed = zlib.crc32(name.encode()) + (part[0].start or 0)
        arrays.fill_normal(out, mean, self._deviation(name), seed)

    def map(self, name: str) -> NDArray[Any]:
        """The stacked codes or scales of MXFP4 experts."""
        if not self.has(name) or (expected := self._expected.get(name)) is None:
            raise RunnerError(f"random weights have no {name}")
        experts, *shape = expected.shape
        # Each expert is a window on one draw, which all the layers share.
        size = math.prod(shape)
        draw = self._draw_bytes(size + experts - 1, are_scales=name.endswith("_scales"))
        windows = np.lib.stride_tricks.sliding_window_view(draw, size, writeable=True)
        return windows.reshape(expected.shape)

    def _deviation(self, name: str) -> float:
        # Random attention is an average, which makes all tokens alike within a few layers. They
        # would then choose the same experts, so here the embedding outweighs it.
        if self.config.has("num_experts_per_tok"):
            if name.endswith("embed_tokens.weight"):
                return 1.0
            if name.endswith(("o_proj.weight", "out_proj.weight")):
                return 0.002
        return 0.02
