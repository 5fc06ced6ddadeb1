"""An answer ends before its first stop string, no part of which is ever shown."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from infini.ops.runner.answer import Answer
from infini.ops.runner.checkpoint import Checkpoint
from infini.ops.runner.checkpoint.tokenizer import LibraryText
from tests.runner.support import edit, examples
from tests.runner.tiny_tokenizers import byte_fallback, byte_level
from tests.support.tiny_models import tiny_model

LETTERS = "ab 1\né"


class PlainText(LibraryText):
    def __init__(self, tokenizer, *special):
        tokenizer.add_special_tokens(list(special))
        super().__init__(tokenizer, {}, "")

    def _chat_template(self):
        return None


def streamed(text, said, stops=()):
    """The pieces that are shown, and the answer."""
    answer, pieces = Answer(text, [], frozenset(), stops), []
    for token in text.encode(said, chat=False):
        if not answer.has_ended:
            pieces.append(answer.add(token))
    return [*pieces, answer.finish()], answer


@pytest.mark.parametrize("tokenizer", [byte_fallback(), byte_level()], ids=["fallback", "level"])
@examples(200)
@given(said=st.text(LETTERS, max_size=20), stop=st.text(LETTERS, min_size=1, max_size=3))
def test_any_text(tokenizer, said, stop):
    pieces, answer = streamed(PlainText(tokenizer), said, [stop])
    assert "".join(pieces) == answer.message == said.partition(stop)[0]
    assert answer.has_ended == (stop in said)


@pytest.mark.parametrize(
    ("said", "stops", "pieces"),
    [
        ("cxcxyc", ["xyz", "yc"], ["c", "", "xc", "", "", "x", ""]),
        ("cxy", ["xyz"], ["c", "", "", "xy"]),
        ("cab", ["b", "ab"], ["c", "", ""]),
        ("c<s>d</s>xy", ["</s>x"], ["c", "", "d", "", "", ""]),
    ],
    ids=["held-only-while-it-may-match", "unfinished", "earliest", "special-token"],
)
def test_pieces(said, stops, pieces):
    assert streamed(PlainText(byte_level()), said, stops)[0] == pieces


def test_the_channels_of_gpt_oss():
    text = PlainText(byte_level(), "<|start|>", "<|channel|>", "<|message|>", "<|end|>")
    final = "<|channel|>final<|message|>1 < 2"
    pieces, answer = streamed(
        text, f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{final}"
    )
    assert "".join(pieces) == "<think>\nHm.\n</think>\n\n1 < 2"
    assert answer.message == streamed(text, final)[1].message == "1 < 2"


def test_each_answer_stops_where_transformers_stops(folder, generate, device):
    text, model = Checkpoint(str(folder)).text(), tiny_model("llama3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    letters = text.encode("abcdefghijklmnopqrstuvwxyz", chat=False)
    others = [*set(range(263)) - set(letters)]

    def theirs(prompt, **options):
        ids = torch.tensor([text.encode(prompt, chat=False)])
        options |= {"suppress_tokens": others, "tokenizer": tokenizer, "max_new_tokens": 24}
        return tokenizer.decode(model.generate(ids, **options)[0, ids.shape[1] :])

    stops = [theirs("1")[3:6], theirs("2")[9:11]]
    expected = [theirs(prompt, stop_strings=stops) for prompt in "12"]
    shown = [next(t.removesuffix(s) for s in stops if t.endswith(s)) for t in expected]
    edit(folder / "generation_config.json", suppress_tokens=others, stop_strings=stops[0])
    flags = ["--raw", "-p", "1", "-p", "2", "--stop", stops[1], "--device", str(device)]
    status, out, err = generate(folder, *flags)
    assert (status, out) == (0, f"{shown[0]}\n--- 2 of 2 ---\n{shown[1]}\n")
    assert f"; {sum(map(len, expected))} generated" in err
