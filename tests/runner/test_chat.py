"""`chat`, with piped turns and at a terminal."""

import os
import re
import select
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from infini.ops._commands import main
from infini.ops.runner.checkpoint import Checkpoint
from infini.ops.runner.engine import Engine
from tests.runner.support import edit
from tests.support.tiny_models import tiny_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"
)
# As Qwen3.5's, it opens the answer with text that the history lacks.
THINKING_TEMPLATE = TEMPLATE + "<think>"
STATS = r"\[(\d+) cached and (\d+) new tokens"


@pytest.fixture
def talker(folder):
    """A model that says only letters, so that its text encodes to the tokens that it chose."""
    letters = Checkpoint(str(folder)).text().encode("abcdefghijklmnopqrstuvwxyz", chat=False)
    edit(folder / "generation_config.json", suppress_tokens=[*set(range(263)) - set(letters)])
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE, bos_token="<s>")
    return folder


@pytest.fixture
def chat(capfd, monkeypatch, tmp_path):
    def run(model, typed, *flags):
        (tmp_path / "typed").write_bytes(typed)
        with open(tmp_path / "typed") as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            capfd.readouterr()
            return main(["chat", "-m", str(model), "-n", "6", *flags]), *capfd.readouterr()

    return run


@pytest.mark.parametrize("template", [TEMPLATE, THINKING_TEMPLATE], ids=["plain", "thinking"])
def test_turns_are_those_of_transformers(talker, chat, device, template):
    edit(talker / "tokenizer_config.json", chat_template=template)
    flags = ["--system", "Be brief.", "-p", "one\ntwo", "--device", str(device)]
    status, out, err = chat(talker, "\ufeffnaïve\r\n\r\n模型".encode(), *flags)
    assert status == 0, err

    model, tokenizer = tiny_model("llama3"), transformers.AutoTokenizer.from_pretrained(talker)
    config = transformers.GenerationConfig.from_pretrained(talker)
    messages, lengths = [{"role": "system", "content": "Be brief."}], []
    for text in ("one\ntwo", "naïve", "模型"):
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = model.generate(torch.tensor([ids]), config, max_new_tokens=6)[0, len(ids) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        lengths.append(len(ids))
    assert out.splitlines() == [each["content"] for each in messages[2::2]]

    kept = 5 if template == TEMPLATE else -len("<think>")
    cached = [0, *(length + kept for length in lengths[:-1])]
    assert re.findall(STATS, err) == [
        (str(old), str(length - old)) for old, length in zip(cached, lengths, strict=True)
    ]


def test_clear_and_exit(talker, chat):
    status, out, _ = chat(talker, b"hello\nhello\n/clear\nhello\n/exit\nunread\n")
    first, second, third = out.splitlines()
    assert status == 0
    assert first == third != second


def test_a_stop_string_stays_out_of_the_history(talker, chat):
    whole = chat(talker, b"hello\n")[1]
    stop = whole[2:4]
    shown = whole[: whole.index(stop)]
    edit(
        talker / "tokenizer_config.json",
        chat_template="{{ raise_exception(messages[1].content ~ '!') if messages[1] else '' }}"
        + TEMPLATE,
    )
    _, out, err = chat(talker, b"hello\nagain\n", "--stop", stop)
    assert out == f"{shown}\n"
    assert f"({shown}!)" in err


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (b"a\n" + b"x" * 1000, ["the conversation has", "context of 1024", "/clear"]),
        (b"a\ncaf\xe9\n", ["not UTF-8", "line 2", "0xe9"]),
    ],
    ids=["full", "latin-1"],
)
def test_a_piped_turn_that_fails_ends_the_chat(talker, chat, typed, words):
    status, out, err = chat(talker, typed + b"\nb\n")
    assert (status, len(out.splitlines())) == (1, 1)
    assert all(word in err.splitlines()[-1] for word in words)


def test_a_model_with_no_template_fails_before_it_loads(folder, chat, assert_refused):
    edit(folder / "tokenizer_config.json", remove=["chat_template"])
    (folder / "model.safetensors").unlink()
    status, _, err = chat(folder, b"hello\n")
    assert status == 1
    assert re.fullmatch(r"error: .* has no chat template.*\n", err)
    assert_refused(folder, "no chat template", flags=["--system", "Be brief."])


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_terminal_gets_no_escape_sequences(original, monkeypatch, capfd, command):
    text = "a\x1b]0;title\x07\x9b2J\r\n\tb\x08"
    steps = [{0: token} for token in Checkpoint(str(original)).text().encode(text, chat=False)]
    monkeypatch.setattr(Engine, "decode", lambda *_: iter(steps))
    words = [command, "-m", str(original), "-p", "hello"]
    assert main(words) == 0
    assert capfd.readouterr().out == f"{text}\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(words) == 0
    assert capfd.readouterr().out == "a\\x1b]0;title\\x07\\x9b2J\n\tb\\x08\n"


def test_nor_does_it_from_a_template_that_fails(folder, assert_refused):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    assert_refused(folder, "\\x1b[2J")


def test_at_a_terminal(talker, children_take_ctrl_c):
    edit(talker / "config.json", max_position_embeddings=100_000)
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "infini.ops", "chat", "-m", talker, "--device", "cpu"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}

    def until(pattern):
        screen = b""
        while not (found := re.search(pattern.encode(), screen, re.DOTALL)):
            assert select.select([keyboard], [], [], 120)[0], screen
            screen += os.read(keyboard, 4096)
        return found

    with subprocess.Popen([*command, "-n", "90000"], env=environment, **streams) as process:
        try:
            until("Ctrl-D leaves.*> ")
            os.write(keyboard, b"1\r")
            until("[a-z]{20}")
            process.send_signal(signal.SIGINT)
            until(r"\[stopped\].*> ")
            os.write(keyboard, b"clear\x01/\r")  # Ctrl-A goes to the start of the line.
            until("forgotten.*> ")
            os.write(keyboard, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
