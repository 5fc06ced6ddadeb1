"""The streamed pieces, joined, are the text that an answer adds to its prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infini.ops.runner.checkpoint.detokenizer import IncrementalDetokenizer
from infini.ops.runner.engine import Engine
from tests.runner.support import examples
from tests.runner.tiny_tokenizers import SPECIAL, byte_fallback, byte_level
from tests.support.tiny_models import tiny_model

TEXTS = st.text("ab 1\né模👩\ufffd", max_size=4)


def pieces(tokenizer, prompt, answer):
    decoder = IncrementalDetokenizer(tokenizer, set(map(tokenizer.token_to_id, SPECIAL)), prompt)
    return [*map(decoder, answer), decoder.finish()]


@pytest.mark.parametrize("tokenizer", [byte_fallback(), byte_level()], ids=["fallback", "level"])
@examples(300)
@given(data=st.data())
def test_any_tokens(tokenizer, data):
    prompt = tokenizer.encode(data.draw(TEXTS)).ids
    valid = TEXTS.map(lambda text: tokenizer.encode(text).ids)
    cut = st.builds(lambda ids, part: ids[part], valid, st.slices(8))
    stray = st.lists(st.integers(0, tokenizer.get_vocab_size() + 5), max_size=2)
    answer = [token for run in data.draw(st.lists(valid | cut | stray)) for token in run]

    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    # Invalid bytes can spoil a run that begins in the prompt. The answer then stands alone.
    expected = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(answer)
    assert "".join(pieces(tokenizer, prompt, answer)) == expected


def test_only_a_run_of_bytes_is_held_back():
    tokenizer = byte_fallback()
    answer = list(map(tokenizer.token_to_id, ["▁b", "<0xC3>", "<0xA9>", "▁c", "a"]))
    assert pieces(tokenizer, tokenizer.encode("a").ids, answer) == [" b", "", "", "é c", "a", ""]


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("▁b ▁c", " b c"),
        ("b <0x0A> <0xBB> ▁c", "b\ufffd\ufffd c"),
        ("<s> ▁b <0x0A>", " b\n"),
        ("b <0xF0>", "b\ufffd"),
    ],
)
def test_what_generate_prints(folder, generate, monkeypatch, answer, text):
    tokenizer = byte_fallback()
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny_model("llama3", vocab_size=tokenizer.get_vocab_size()).save_pretrained(folder)
    steps = [dict.fromkeys([0, 1], tokenizer.token_to_id(token)) for token in answer.split()]
    monkeypatch.setattr(Engine, "generate", lambda *_: iter(steps))
    status, out, _ = generate(folder, "--raw", "--prompt", "a", "--batch", "2")
    assert (status, out) == (0, f"{text}\n--- 2 of 2 ---\n{text}\n")
