"""With no `--prompt`, standard input is the prompt, and one that has none never blocks."""

import os
import threading
from contextlib import ExitStack

import pytest

from infini.ops.runner import piped_prompt


@pytest.fixture
def connect(monkeypatch):
    """Makes the reading end of a pair standard input, and returns the writing end."""
    with ExitStack() as stack:

        def to(reading, writing):
            monkeypatch.setattr("sys.stdin", stack.enter_context(open(reading)))
            return stack.enter_context(open(writing, "wb", buffering=0))

        yield to


@pytest.mark.parametrize(
    ("data", "prompt"),
    [
        (b"hello", "hello"),
        (b" a\n\nb\n\n", " a\n\nb\n"),
        ("\ufeffé\r\n模\r\n".encode(), "é\n模"),
    ],
    ids=["plain", "lines", "windows"],
)
def test_all_but_the_last_line_end(original, generate, connect, data, prompt):
    with connect(*os.pipe()) as writer:
        writer.write(data)
    given = generate(original, "--raw", "--prompt", prompt)[:2]
    assert generate(original, "--raw")[:2] == given
    assert given != generate(original, "--raw")[:2], "the pipe is empty by now"


def test_a_writer_that_pauses(original, generate, connect):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    writer = connect(reading, writing)
    writer.write(b"one ")
    rest = threading.Timer(0.3, lambda: (writer.write(b"two"), writer.close()))
    rest.start()
    piped = generate(original, "--raw")[:2]
    rest.join()
    assert piped == generate(original, "--raw", "--prompt", "one two")[:2]


@pytest.mark.parametrize(("closed", "note"), [(True, "is empty"), (False, "nothing came")])
def test_empty_or_idle_pipe(original, generate, connect, monkeypatch, closed, note):
    monkeypatch.setattr(piped_prompt, "MAX_IDLE_SECONDS", 0.1)
    default = generate(original, "--raw")[1]
    writer = connect(*os.pipe())
    if closed:
        writer.close()
    status, out, err = generate(original, "--raw")
    assert (status, out) == (0, default)
    assert note in err


def test_a_terminal_is_not_read(original, generate, connect):
    default = generate(original, "--raw")[1]
    connect(*reversed(os.openpty())).write(b"typed ahead\n\x04")
    assert generate(original, "--raw")[:2] == (0, default)


@pytest.mark.parametrize(
    ("data", "word"),
    [(b"caf\xe9", "not UTF-8"), ("a".encode("utf-16-le"), "NUL"), (b"x" * 11, "over 10 char")],
)
def test_refused(original, assert_refused, connect, monkeypatch, data, word):
    monkeypatch.setattr(piped_prompt, "MAX_CHARACTERS", 10)
    with connect(*os.pipe()) as writer:
        writer.write(data)
    assert_refused(original, "standard input", word)


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")], ids=ascii
)
def test_prompt_files_join_the_batch_in_order(original, generate, tmp_path, encoding, line_end):
    (tmp_path / "a").write_text("one\ncafé\n", encoding=encoding, newline=line_end)
    from_file = generate(original, "--raw", "--prompt-file", str(tmp_path / "a"), "-p", "b")[:2]
    assert from_file == generate(original, "--raw", "-p", "one\ncafé", "-p", "b")[:2]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("one\r\ncafé".encode("cp1252"), ["line 2 has the byte 0xe9", "Windows-1252"]),
        ("one".encode("utf-16"), ["line 1 has the byte 0xff", "UTF-16"]),
        ("one".encode("utf-16-be"), ["line 1 has a NUL", "UTF-16"]),
        (b"\xef\xbb\xbf\r\n", ["is empty"]),
        (None, ["cannot read", "No such file"]),
    ],
    ids=["windows-1252", "utf-16", "utf-16-unmarked", "empty", "missing"],
)
def test_a_bad_prompt_file_fails_before_the_model_is_opened(assert_refused, tmp_path, data, words):
    if data is not None:
        (tmp_path / "a.txt").write_bytes(data)
    assert_refused(tmp_path / "absent", "a.txt", *words, flags=["-f", str(tmp_path / "a.txt")])
