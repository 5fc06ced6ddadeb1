"""Writes GGUF files of random weights, and times llama.cpp on them. Its tools must be on the path.

Use a build for this processor: conda-forge's has only SSE kernels, and is several times slower.
For AMX, avoid GCC 11 and 12, which drop the stores of ggml's tile configuration: it dies of SIGILL.
"""

import itertools
import json
import shutil
import string
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from infini.ops.runner.checkpoint import PRESETS

# Where a block has its fp16 scales, and values that make its weights about 0.02.
_SCALES = {"Q8_0": {0: 3e-4}, "Q4_0": {0: 4e-3}, "Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q6_K": {208: 2e-5}}
_DISTINCT_BLOCKS = 4099


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def _matrices(config: dict[str, Any], kind: str) -> Iterator[tuple[str, int, int, str]]:
    """Names, sizes and types, which are mixed as `llama-quantize` mixes them."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layers, usual = config["num_hidden_layers"], kind.upper().removesuffix("_M")
    head = "Q6_K" if usual.startswith("Q4") else usual
    is_tied = config.get("tie_word_embeddings")
    yield "token_embd", config["vocab_size"], hidden, head if is_tied else usual
    if not is_tied:
        yield "output", config["vocab_size"], hidden, head
    for layer in range(layers):
        eighth = layers // 8
        is_finer = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        varying = "Q6_K" if usual == "Q4_K" and is_finer else usual
        yield f"blk.{layer}.attn_q", hidden, hidden, usual
        yield f"blk.{layer}.attn_k", kv, hidden, usual
        yield f"blk.{layer}.attn_v", kv, hidden, varying
        yield f"blk.{layer}.attn_output", hidden, hidden, usual
        yield f"blk.{layer}.ffn_gate", inner, hidden, usual
        yield f"blk.{layer}.ffn_up", inner, hidden, usual
        yield f"blk.{layer}.ffn_down", hidden, inner, varying


def _random_bytes(type_name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.uint8]:
    """A short run of valid blocks, repeated: drawing all of them would outlast the benchmark."""
    random = np.random.default_rng(seed)
    if type_name == "BF16":
        blocks = random.normal(0, 0.02, _DISTINCT_BLOCKS).astype("bfloat16").view(np.uint8)
    else:
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
        blocks = random.integers(256, size=(_DISTINCT_BLOCKS, block_bytes), dtype=np.uint8)
        for offset, scale in _SCALES[type_name].items():
            scales = random.choice([-scale, scale], (_DISTINCT_BLOCKS, 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = (abs(scales) if type_name == "Q4_K" else scales).view(
                np.uint8
            )
    return np.resize(blocks, shape)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Words of up to three letters, which have about as many merges as Llama 3's tokens."""
    letters = string.ascii_letters[:50]
    words = ["".join(word) for n in (2, 3) for word in itertools.product(letters, repeat=n)]
    words = words[: size - 512]
    tokens = [*sorted(ByteLevel.alphabet()), *words]
    specials = [f"<|special_{index}|>" for index in range(size - len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens + specials)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(specials)
    )
    writer.add_token_merges([f"{w[:cut]} {w[cut:]}" for w in words for cut in range(1, len(w))])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)


def write_gguf(preset: str, kind: str, path: Path) -> None:
    """`preset` has Llama's form, and `kind` is `bf16`, `q8_0`, `q4_0` or `q4_k_m`."""
    config, writer = PRESETS[preset], gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, config["vocab_size"])

    layers, ones = range(config["num_hidden_layers"]), np.ones(config["hidden_size"], np.float32)
    norms = ["output_norm", *(f"blk.{i}.{part}_norm" for i in layers for part in ("attn", "ffn"))]
    for name in norms:
        writer.add_tensor_info(f"{name}.weight", ones.shape, ones.dtype, ones.nbytes)
    matrices = []
    for name, n, k, type_name in _matrices(config, kind):
        stored_type = gguf.GGMLQuantizationType[type_name]
        shape = gguf.quant_shape_to_byte_shape((n, k), stored_type)
        writer.add_tensor_info(
            f"{name}.weight", shape, np.dtype(np.uint8), n * shape[1], stored_type
        )
        matrices.append((type_name, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _ in norms:
        writer.write_tensor_data(ones)
    for seed, (type_name, shape) in enumerate(matrices):
        writer.write_tensor_data(_random_bytes(type_name, shape, seed))
    writer.close()


def fastest(model: Path, threads: int, options: str, *, quick: bool = False) -> float:
    """Microseconds for a test of `llama-bench`. Unless `quick`, the better of two runs each with
    and without flash attention."""
    common = f"-t {threads} -o json --no-warmup {'-r 1' if quick else '-r 2 -fa 0,1'}"
    command = ["llama-bench", "-m", str(model), *common.split(), *options.split()]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return float(min(min(test["samples_ns"]) for test in report)) / 1e3


def measure(model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> tuple[float, float]:
    """Microseconds for the prompt, and for each token after it."""
    prefill = fastest(model, threads, f"-p {prompt_tokens} -n 0")
    return prefill, fastest(model, threads, f"-p 0 -n {new_tokens} -d {prompt_tokens}") / new_tokens
