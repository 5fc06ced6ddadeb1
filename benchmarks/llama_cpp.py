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

from infini.ops.runner.arrays import Array
from infini.ops.runner.weights import Weights


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None and importlib.util.find_spec("gguf") is not None


def _named_tensors(weights: Weights) -> Iterator[tuple[str, Array]]:
    yield "token_embd", weights.embedding
    yield "output_norm", weights.final_norm
    if weights.head is not weights.embedding:
        yield "output", weights.head
    cuts = np.cumsum([weights.num_heads, weights.num_kv_heads]) * weights.config.head_dim
    for index, layer in enumerate(weights.layers):
        tensors = {
            "attn_norm": layer.attention_norm,
            **dict(zip(("attn_q", "attn_k", "attn_v"), np.split(layer.qkv, cuts), strict=True)),
            "attn_output": layer.output,
            "ffn_norm": layer.mlp_norm,
            **dict(zip(("ffn_gate", "ffn_up"), np.split(layer.gate_up, 2), strict=True)),
            "ffn_down": layer.down,
        }
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in tensors.items())


def write_gguf(weights: Weights, path: Path) -> None:
    gguf = importlib.import_module("gguf")
    config, writer = weights.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    for name, tensor in _named_tensors(weights):
        if tensor.ndim == 1:
            writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
        else:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(f"{name}.weight", tensor.view(np.uint8), raw_dtype=bf16)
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
