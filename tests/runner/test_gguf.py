"""GGUF files give the logits of `transformers` on the weights that the `gguf` package decodes."""

import os
import subprocess
import sys

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from hypothesis import given
from hypothesis import strategies as st

from infini.ops.runner.checkpoint import open_checkpoint
from infini.ops.runner.devices import Ranks, choose_device
from infini.ops.runner.errors import RunnerError
from tests.runner import gguf_files
from tests.runner.gguf_files import contents, write
from tests.runner.support import examples
from tests.runner.test_hub import MODEL, hub  # noqa: F401  (A fixture.)
from tests.runner.test_quantized import assert_logits, formats_of, run, run_on_two_ranks
from tests.runner.tiny_tokenizers import byte_fallback
from tests.support.tiny_models import FAMILIES, YARN, rounded

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
# GGUF keeps no sliding windows.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}


def q4_k_m(name):
    return "Q6_K" if any(each in name for each in ("attn_v", "down", "output.", "embd")) else "Q4_K"


def by_part(default, **types):
    return lambda name: next((kind for part, kind in types.items() if part in name), default)


@pytest.fixture(scope="module")
def small():
    """Metadata and tensors to alter."""
    return contents("llama3", lambda name: "Q8_0", **SMALL)[1:]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, device, tmp_path):
    type_of = by_part("F32", attn_k="BF16", attn_v="F16")
    reference, *file = contents(family, type_of, **SMALL | NO_WINDOW, num_hidden_layers=2)
    path = write(tmp_path / "model.gguf", *file)
    assert_logits(reference, run(path, Ranks(choose_device(str(device)))))
    assert_logits(reference, run_on_two_ranks(path))


GEMMA3 = {"query_pre_attn_scalar": 8, "sliding_window": 3, "layer_types": None}
GPT_OSS = {"sliding_window": 3, "num_hidden_layers": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "settings", "left_out"),
    [
        ("gemma3", GEMMA3 | {"num_hidden_layers": 7}, None),
        ("gemma3", GEMMA3 | {"num_hidden_layers": 62, "head_dim": 16}, None),
        ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": True}}, None),
        ("gpt_oss", GPT_OSS | {"rope_parameters": None}, "gpt-oss.rope.scaling.yarn_truncate"),
        ("qwen3", {"rope_parameters": YARN}, None),
        (
            "llama3",
            {
                "rope_parameters": YARN
                | {"beta_fast": 2.0, "beta_slow": 0.1, "attention_factor": 0.7}
            },
            None,
        ),
    ],
)
def test_windows_sinks_and_yarn(family, settings, left_out, tmp_path):
    type_of = by_part("Q8_0", exps="MXFP4")
    reference, metadata, tensors = contents(family, type_of, **SMALL | settings)
    path = write(tmp_path / "model.gguf", metadata | {left_out: None}, tensors)
    assert_logits(reference, run(path, Ranks()))


@pytest.mark.parametrize(
    ("family", "type_of", "formats"),
    [
        ("llama-tied-linear-rope", q4_k_m, "q6_k q4_k q6_k q6_k q4_k q6_k"),
        (
            "llama-biased",
            by_part("Q4_0", embd="F16", attn_q="Q4_1", attn_k="Q5_0", up="Q5_1"),
            "q4_0 q4_1 q5_0 q4_0 q4_0 q4_0 q5_1 q4_0",
        ),
        (
            "qwen3",
            by_part("Q5_K", embd="Q8_0", attn_k="BF16", down="IQ4_XS"),
            "q8_0 q5_k q5_k q5_k q5_k q5_k iq4_xs",
        ),
        ("qwen3_moe", q4_k_m, "q6_k q6_k q4_k q6_k q6_k q4_k q6_k"),
        ("granitemoe", by_part("Q8_0", down="MXFP4"), "q8_0 q8_0 q8_0 q8_0 q8_0 mxfp4"),
    ],
)
def test_mixtures_of_types(family, type_of, formats, device, tmp_path):
    reference, *file = contents(family, type_of, hidden_size=512, intermediate_size=512)
    path, ranks = write(tmp_path / "model.gguf", *file), Ranks(choose_device(str(device)))
    result = run(path, ranks)
    assert_logits(reference, result, atol=3e-3)
    assert set(formats_of(result[0])) == set(formats.split())
    assert_logits(reference, run_on_two_ranks(path), atol=3e-3)


def test_sixteen_bits_may_round_the_inputs_of_products(device, tmp_path):
    path = write(tmp_path / "model.gguf", *contents("qwen3", q4_k_m)[1:])
    ranks = Ranks(choose_device(str(device)))
    exact, (model, _, logits) = run(path, ranks)[2][0], run(path, ranks, dtype=None)
    assert model.dtype == "bfloat16"
    assert all(matrix.quantize_input for matrix in model.scope.weights.quantized_matrices())
    assert np.linalg.norm(logits[0] - exact) < 0.05 * np.linalg.norm(exact)


def test_ranks_cannot_cut_a_block(tmp_path):
    path = write(tmp_path / "model.gguf", *contents("llama3", q4_k_m)[1:])
    with pytest.raises(RunnerError, match="cannot be cut at 128, inside a block of 256"):
        run_on_two_ranks(path)


def test_the_order_of_a_keys_rows(small, tmp_path):
    metadata, tensors = small
    rows = np.repeat(np.arange(16, dtype=np.float32)[:, None], 32, 1)
    numbered = {"blk.0.attn_k.weight": (rows, gguf.GGMLQuantizationType.F32)}
    source = open_checkpoint(str(write(tmp_path / "a.gguf", metadata, tensors | numbered)))
    order = source.map("model.layers.0.self_attn.k_proj.weight")[:, 0].tolist()
    assert order == [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]


def test_gate_and_up_in_one_stack(tmp_path):
    reference, metadata, tensors = contents("mixtral", lambda name: "Q8_0", **SMALL | NO_WINDOW)
    (gate, kind), (up, _) = (tensors.pop(f"blk.0.ffn_{x}_exps.weight") for x in ("gate", "up"))
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], 1), kind
    assert_logits(reference, run(write(tmp_path / "a.gguf", metadata, tensors), Ranks()))


@pytest.mark.parametrize("choice", ["q8_0", "q4_0"])
def test_quantize_takes_a_file_of_floats(choice, small, tmp_path, assert_refused):
    reference, *file = contents("qwen3", **SMALL)
    assert_logits(
        rounded(reference, choice), run(write(tmp_path / "a.gguf", *file), Ranks(), choice)
    )
    assert_refused(
        write(tmp_path / "b.gguf", *small), "already quantized", flags=["--quantize", choice]
    )


def test_a_split_file(small, tmp_path, generate, assert_refused):
    expected = generate(write(tmp_path / "whole", *small))[1]
    write(tmp_path / "a.gguf", *small, split_max_tensors=5, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.glob("a-*"))
    assert expected.strip()
    assert generate(first)[1] == generate(f"{tmp_path}:A")[1] == expected
    assert_refused(second, "give the first", first.name[1:])
    last.replace(second)
    assert_refused(first, second.name, "split.no must be 1")
    second.unlink()
    assert_refused(first, f"{second.name} is missing")


def test_the_hub(small, hub, folder, generate, assert_refused, monkeypatch):  # noqa: F811
    def list_repo_files(model, revision):
        if hub.failure:
            raise hub.failure
        return os.listdir(folder)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    for decoy in ("mmproj-Q4_K_M", "a-Q4_K_M_X", "a-IQ4_K_M"):
        (folder / f"{decoy}.gguf").touch()
    expected = generate(write(folder / "model.q8_0.gguf", *small))[1]
    write(folder / "model-Q4_K_M.gguf", *small, split_max_tensors=7)
    assert_refused(f"{MODEL}:Q4_K", "no GGUF file for 'Q4_K'", "model.q8_0.gguf")
    for _ in range(2):
        assert generate(f"{MODEL}:Q4_K_M")[:2] == generate(f"{MODEL}:Q8_0")[:2] == (0, expected)
        hub.failure = errors.LocalEntryNotFoundError("offline")


def text_of(small, tmp_path, **keys):
    metadata = small[0] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return open_checkpoint(str(write(tmp_path / "a.gguf", metadata, small[1]))).text()


@pytest.mark.parametrize(
    ("pre", "tokens"),
    [
        ("gpt-2", "12 3 4 Ġa <think> </s>"),
        ("smollm", "1 2 3 4 Ġa <think> </s>"),
        ("qwen2", "1 2 3 4 Ġa <think> </s>"),
        ("dbrx", "12 3 4 Ġa <think> </s>"),
        ("gpt-4o", "12 3 4 Ġa <think> </s>"),
        ("llama-bpe", "<s> 123 4 Ġa <think> </s>"),
        ("tekken", "<s> 1 2 3 4 Ġa <think> </s>"),
    ],
)
def test_pre_tokenizers(pre, tokens, small, tmp_path):
    text = text_of(small, tmp_path, pre=pre)
    ids = text.encode("1234 a<think></s>", chat=False)
    assert [gguf_files.TOKENS[index] for index in ids] == tokens.split()
    assert "".join(map(text.decoder(), ids)) == "1234 a<think>"
    assert text.end_tokens == {257}


@pytest.mark.parametrize(
    "template", ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"]
)
def test_a_chat_begins_with_one_bos(template, small, tmp_path):
    metadata = small[0] | {"tokenizer.chat_template": template}
    text = text_of((metadata, small[1]), tmp_path, add_bos_token=True, eot_token_id=5)
    assert text.encode(" a", chat=True) == [256, 258]
    assert text.end_tokens == {5, 257}


@examples(40)
@given(prompt=st.lists(st.sampled_from([*"abc12 \né", "</s>"])).map("".join))
def test_sentencepiece(prompt, small, tmp_path):
    expected = byte_fallback()
    tokens = sorted(vocab := expected.get_vocab(), key=vocab.get)
    kinds = [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259)
    keys = {
        "tokens": tokens,
        "token_type": kinds,
        "scores": [-float(i) for i in range(len(tokens))],
    }
    keys |= {"model": "llama", "merges": None, "bos_token_id": 1, "eos_token_id": 2}
    text = text_of(small, tmp_path, **keys)
    ids = text.encode(prompt, chat=False)
    assert ids == [1, *expected.encode(prompt).ids]
    decoder = text.decoder()
    assert "".join(map(decoder, ids)) + decoder.finish() == expected.decode(ids)


def test_sampling_advice(small, tmp_path):
    advice = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    advice |= {"general.sampling.min_p": 0.25}
    source = open_checkpoint(str(write(tmp_path / "a.gguf", small[0] | advice, small[1])))
    sampling = source.generation.sampling(None, None, None, None, 0)
    assert (sampling.temperature, sampling.top_k, sampling.min_p) == (0.5, 7, 0.25)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"general.architecture": "qwen35"}, ["general.architecture", "qwen35"]),
        ({"llama.rope.scaling.type": "yarn"}, ["rope.scaling.type", "yarn", "rope_freqs"]),
        ({"llama.rope.scaling.type": "longrope"}, ["rope.scaling.type", "longrope"]),
        ({"llama.rope.dimension_count": 4}, ["rope.dimension_count", "8", "4"]),
        ({"llama.attention.sliding_window": 4}, ["attention.sliding_window", "not implemented"]),
        ({"llama.attention.head_count": [4, 4]}, ["attention.head_count", "[4, 4]"]),
        ({"llama.block_count": 2}, ["lacks", "layers.1"]),
        ({"llama.feed_forward_length": 64}, ["blk.0.ffn_gate.weight", "[64, 32]", "[32, 32]"]),
        ({"llama.embedding_length": None}, ["embedding_length", "nothing"]),
        ({"tokenizer.ggml.pre": "falcon"}, ["tokenizer.ggml.pre", "falcon"]),
        ({"tokenizer.ggml.pre": None}, ["tokenizer.ggml.pre", "nothing"]),
        ({"tokenizer.ggml.model": "bert"}, ["tokenizer.ggml.model", "bert"]),
        ({"tokenizer.ggml.merges": ["a b"]}, ["not a tokenizer", "ab"]),
        ({"tokenizer.ggml.merges": ["<think> <think>"]}, ["not a tokenizer"]),
        ({"tokenizer.ggml.token_type": [1]}, ["token_type", "263 numbers"]),
        ({"tokenizer.ggml.bos_token_id": 263}, ["bos_token_id", "263"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_refused_metadata(change, words, small, tmp_path, assert_refused):
    assert_refused(write(tmp_path / "a.gguf", small[0] | change, small[1]), *words)


@pytest.mark.parametrize(
    ("name", "shape", "kind", "words"),
    [
        (
            "blk.0.ffn_up.weight",
            (1, 84),
            "Q2_K",
            ["blk.0.ffn_up.weight", "Q2_K", "not implemented"],
        ),
        ("blk.0.attn_sinks.weight", (1, 34), "Q8_0", ["holds blk.0.attn_sinks.weight"]),
        ("blk.0.attn_norm.weight", (34,), "Q8_0", ["blk.0.attn_norm.weight", "got Q8_0"]),
        ("blk.0.ffn_up_exps.weight", (2, 2, 34), "Q8_0", ["ffn_up_exps", "expert_count"]),
        ("rope_freqs.weight", (34,), "Q8_0", ["rope_freqs.weight", "F32"]),
    ],
)
def test_refused_tensors(name, shape, kind, words, small, tmp_path, assert_refused):
    tensor = np.zeros(shape, np.uint8), gguf.GGMLQuantizationType[kind]
    assert_refused(write(tmp_path / "a.gguf", small[0], small[1] | {name: tensor}), *words)


def test_files_that_are_not_whole(small, tmp_path, assert_refused):
    data = (path := write(tmp_path / "a.gguf", *small)).read_bytes()
    for damaged in (b"", b"version https://git-lfs", data[:30], data[:2000], data[:-40]):
        path.write_bytes(damaged)
        assert_refused(path, "truncated, damaged or not a GGUF file")
    write(path, *small, endianess=gguf.GGUFEndian.BIG)
    assert_refused(path, "big-endian")
    assert_refused(tmp_path / "b.gguf", "b.gguf is missing")


@examples(300)
@given(data=st.data())
def test_any_bytes_anywhere_in_the_header(small, tmp_path, generate, data):
    if not (original := tmp_path / "original.gguf").exists():
        write(original, *small)
    content = bytearray(original.read_bytes())
    # Most of the header is the list of tokens, so the parts around it are drawn apart.
    start, end = (
        content.index(b"tokenizer.ggml.tokens") + 60,
        content.index(b"tokenizer.ggml.merges"),
    )
    last = content.index(b"rope_freqs.weight") + 40
    place = data.draw(st.integers(0, start) | st.integers(start, end) | st.integers(end, last))
    patch = data.draw(
        st.binary(min_size=1, max_size=2) | st.sampled_from([b"\xff" * 8, bytes(8), b"\n"])
    )
    content[place : place + len(patch)] = patch
    (path := tmp_path / "a.gguf").write_bytes(content)
    status, _, err = generate(path, "--raw", "--prompt", "a b", "--max-tokens", "2")
    assert status == 0 or (status, err[:7], err.count("\n")) == (1, "error: ", 1)


def test_the_cpu_needs_no_pytorch(small, tmp_path):
    flags = ["generate", "--device", "cpu", "--prompt", "a", "--max-tokens", "2"]
    flags += ["--model", str(write(tmp_path / "a.gguf", *small))]
    script = (
        "import sys; sys.modules['torch'] = None; from infini.ops._commands import main; "
        f"sys.exit(main({flags!a}))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
