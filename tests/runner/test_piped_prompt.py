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
