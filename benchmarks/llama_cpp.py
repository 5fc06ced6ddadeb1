"""Times llama.cpp on the runner's weights. It needs `llama-bench` on the path, and `gguf`.

Use a build for this processor: conda-forge's has only SSE kernels, and is several times slower.
"""

import importlib.util
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from infini.ops.runner.blocks import Decoder, Heads
from infini.ops.runner.devices import Array


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None and importlib.util.find_spec("gguf") is not None


def _named_tensors(model: Decoder) -> Iterator[tuple[str, Array]]:
    embedding, head = model.vocabulary.embedding, model.vocabulary.head.weight
    for weight in model.scope.weights.declared:
        if weight is not head or head.array is not embedding.array:
            yield from ((piece.name, rows) for piece, rows in weight.rows_by_piece())


def write_gguf(model: Decoder, path: Path) -> None:
    gguf = importlib.import_module("gguf")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    settings = model.scope.config
    heads = Heads.parse(settings)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(settings.count("intermediate_size"))
    writer.add_block_count(config.num_layers)
    writer.add_head_count(heads.num_heads)
    writer.add_head_count_kv(heads.num_kv_heads)
    writer.add_layer_norm_rms_eps(settings.number("rms_norm_eps"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_layers)
    for stored_name, tensor in _named_tensors(model):
        name = names.get_name(stored_name, try_suffixes=[".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> tuple[float, float]:
    """Microseconds for the prompt, and for each token after it, with or without flash attention."""

    def fastest(options: str) -> float:
        common = f"-t {threads} -r 2 -fa 0,1 -mmp 0 -o json --no-warmup"
        command = ["llama-bench", "-m", str(model), *common.split(), *options.split()]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return float(min(min(test["samples_ns"]) for test in report)) / 1e3

    prefill = fastest(f"-p {prompt_tokens} -n 0")
    return prefill, fastest(f"-p 0 -n {new_tokens} -d {prompt_tokens}") / new_tokens
