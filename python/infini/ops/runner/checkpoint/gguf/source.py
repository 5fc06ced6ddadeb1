"""A GGUF model as a `Source`. Each expert's matrices appear as modules of their own."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from infini.ops._limits import MAX_EXPERTS
from infini.ops.runner.checkpoint.gguf.config import generation_config, model_config
from infini.ops.runner.checkpoint.gguf.files import read_model
from infini.ops.runner.checkpoint.gguf.vocabulary import GgufText
from infini.ops.runner.checkpoint.mapped import NUMPY_DTYPES, MappedTensors
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.source import DTYPES, FLOATS, GGUF_BLOCKS, Expectations
from infini.ops.runner.checkpoint.tensor_files import StoredTensor
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.errors import RunnerError

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_OWN_LAYER_MODULES = {
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "gpt_oss": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "ffn_norm",  # It has none, and one must not take the place of the above.
        "ffn_gate_inp": "mlp.router",
    },
}
# The matrices that each expert has in a stack, one after another.
_STACKS = {f"ffn_{x}_exps": x.split("_") for x in ("gate", "up", "down", "gate_up")}
_ROPE_FACTORS = "rope_freqs.weight"
# These keep the two sides of a rotary pair next to each other in the rows of Q and K.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe")


def _byte_shape(stored: StoredTensor) -> tuple[int, ...]:
    return gguf.quant_shape_to_byte_shape(stored.shape, gguf.GGMLQuantizationType[stored.dtype])


class GgufCheckpoint(MappedTensors):
    """`model` is a file, or the first of several. With a `tag` it is a repository or a folder."""

    _described_by = "the metadata"

    def __init__(self, model: str, tag: str | None = None) -> None:
        self._metadata, stored = read_model(model, tag)
        self._place = self._metadata.origin
        embedding, factors = stored.get("token_embd.weight"), stored.pop(_ROPE_FACTORS, None)
        if factors is not None and (factors.dtype != "F32" or len(factors.shape) != 1):
            raise RunnerError(f"{factors.file}: {_ROPE_FACTORS} must be a list of F32")
        self.config = model_config(
            self._metadata,
            stored,
            vocab_size=embedding.shape[0] if embedding else 1,
            rope_factors=self._map(factors).tolist() if factors else None,
        )
        self.generation = generation_config(self._metadata)

        self._translated: dict[str, StoredTensor] = {}
        self._gguf_names: dict[str, str] = {}
        for gguf_name, tensor in stored.items():
            if tensor.dtype not in (*FLOATS, *GGUF_BLOCKS):
                raise RunnerError(
                    f"{tensor.file}: {gguf_name!r:.80} has type {tensor.dtype}, which is not "
                    f"implemented; these are: {', '.join((*FLOATS, *GGUF_BLOCKS))}"
                )
            for name, part in self._translate(gguf_name, tensor):
                self._translated[name], self._gguf_names[name] = part, gguf_name
        if embedding is None:
            raise RunnerError(f"{self._place} lacks token_embd.weight")

        types = {name.removesuffix(".weight"): each.dtype for name, each in self._tensors.items()}
        types.setdefault("lm_head", embedding.dtype)
        types = {module: dtype for module, dtype in types.items() if dtype not in FLOATS}
        method = {"quant_method": "gguf", "types": types} if types else {}
        self.quantization = Settings(self._place, method)

    def text(self) -> Text:
        return GgufText(self._metadata)

    def dtype(self) -> str:
        stored = NUMPY_DTYPES.get(self._tensors["model.embed_tokens.weight"].dtype)
        return stored if stored in DTYPES and not self.quantization.values else "bfloat16"

    def check(self, expected: Expectations) -> None:
        self._check(expected, unused=())

    def map(self, name: str) -> NDArray[Any]:
        """A quantized matrix comes as the bytes of each row."""
        rows = self._map(self._tensors[name])
        if self.config.values["model_type"] in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            pairs = rows.reshape(-1, self.config.count("head_dim") // 2, 2, *rows.shape[1:])
            rows = pairs.swapaxes(1, 2).reshape(rows.shape)
        return rows

    @property
    def _tensors(self) -> dict[str, StoredTensor]:
        return self._translated

    def _map(self, stored: StoredTensor) -> NDArray[Any]:
        if stored.dtype not in FLOATS:
            stored = replace(stored, shape=_byte_shape(stored), dtype="U8")
        return super()._map(stored)

    def _shown(self, name: str) -> str:
        return ascii(self._gguf_names.get(name, name))[1:-1]

    def _translate(self, name: str, stored: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        """A tensor that we do not know keeps its name, and `check` then refuses it."""
        module, _, kind = name.rpartition(".")
        in_layer = re.fullmatch(r"blk\.(\d+)\.(\w+)", module)
        index, module = in_layer.groups() if in_layer else (None, module)
        layer = f"model.layers.{index}"
        model_type = self.config.values["model_type"]
        modules = _LAYER_MODULES | _OWN_LAYER_MODULES.get(model_type, {})
        is_granite = model_type == "granitemoe"
        block, router = ("block_sparse_moe", "router") if is_granite else ("mlp", "gate")
        if not in_layer:
            yield (f"{_MODULES[module]}.{kind}" if module in _MODULES else name), stored
        elif module in modules:
            yield f"{layer}.{modules[module]}.{kind}", stored
        elif (module, kind) == ("attn_sinks", "weight"):
            yield f"{layer}.self_attn.sinks", stored
        elif module in _STACKS and kind == "bias":
            yield f"{layer}.{block}.experts.{'_'.join(_STACKS[module])}_proj_bias", stored
        elif module == "ffn_gate_inp":
            yield f"{layer}.{block}.{router}.{kind}", stored
        elif module in _STACKS and len(stored.shape) == 3:
            matrices, (experts, rows, columns) = _STACKS[module], stored.shape
            if (
                experts != self.config.values.get("num_local_experts")
                or experts > MAX_EXPERTS
                or rows % len(matrices)
            ):
                raise RunnerError(
                    f"{stored.file}: {name!r:.80} of shape {list(stored.shape)} "
                    "does not match the expert_count"
                )
            matrix = replace(stored, shape=(rows // len(matrices), columns))
            size_bytes = math.prod(_byte_shape(matrix))
            for place, (expert, each) in enumerate(np.ndindex(experts, len(matrices))):
                part = replace(matrix, offset_bytes=stored.offset_bytes + place * size_bytes)
                yield f"{layer}.{block}.experts.{expert}.{matrices[each]}_proj.{kind}", part
        else:
            yield name, stored
