"""A checkpoint in the Hugging Face layout. It is only ever read as data: no pickle, no code."""

from functools import cached_property

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.mapped import NUMPY_DTYPES, MappedTensors
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, FLOATS, Expectations
from infini.ops.runner.checkpoint.tensor_files import INDEX_FILE, StoredTensor, find_tensors
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.checkpoint.text_part import (
    VISION_TENSORS,
    around_the_model,
    inside_the_model,
    is_multimodal,
    text_config,
)
from infini.ops.runner.checkpoint.tokenizer import TOKENIZER_FILES, TokenizerText

_MODELOPT_FILE = "hf_quant_config.json"
# Old checkpoints saved the rotary frequencies, which follow from the config.
_UNUSED = ("rotary_emb.inv_freq",)
# Activations and the KV cache are never quantized here, so their scales are not needed.
_UNUSED_IF_QUANTIZED = tuple(
    f".{operand}_{parameter}"
    for operand in ("input", "output", "activation", "q", "k", "v", "kv")
    for parameter in ("scale", "global_scale", "zero_point")
)


class Checkpoint(MappedTensors):
    """A `Source` in a folder or on the hub. Weights are fetched last, once all else is accepted."""

    _described_by = "config.json"

    def __init__(self, model: str) -> None:
        configs = ["config.json", "generation_config.json", _MODELOPT_FILE]
        self._files = ModelFiles(model, [*configs, INDEX_FILE, *TOKENIZER_FILES])
        self._folder = self._files.folder
        self._place = str(self._folder)
        config = Settings.read(self._folder / "config.json")
        config.require(configuration_files=None)  # It would name another config to read.
        self.config = text_config(config)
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
            NUMPY_DTYPES[stored.dtype]
            for name, stored in self._tensors.items()
            if name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype in FLOATS
        }
        return next((dtype for dtype in DTYPES if dtypes == {dtype}), "float32")

    def check(self, expected: Expectations) -> None:
        if is_multimodal(self.config):
            expected = expected | dict.fromkeys(VISION_TENSORS)
        self._check(expected, _UNUSED + (_UNUSED_IF_QUANTIZED if self.quantization.values else ()))

    def _find_quantization(self) -> Settings:
        if (settings := self.config.section("quantization_config")).values:
            return settings
        # compressed-tensors' first name for the section, which sparse float models have too.
        if (settings := self.config.section("compression_config")).has("config_groups"):
            return settings
        return Settings.read(self._folder / _MODELOPT_FILE, optional=True)

    def _stored_name(self, name: str) -> str:
        """A model saved without its head lacks the prefix `model.`, and a wrapped one adds it."""
        if name in self._tensors:
            return name
        spellings = [name.removeprefix("model."), f"model.{name}"]
        spellings += [inside_the_model(name), around_the_model(name)]
        return next((spelling for spelling in spellings if spelling in self._tensors), name)

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        return find_tensors(self._files, self.config)
