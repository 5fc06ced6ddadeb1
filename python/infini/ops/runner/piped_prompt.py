"""Prompts that are piped to standard input, or saved in a file."""

import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from infini.ops.runner.devices import Arrays, Ranks, upload
from infini.ops.runner.errors import RunnerError

MAX_CHARACTERS = 1 << 22
# A slow writer looks the same as a parent that leaves the pipe open and never writes.
MAX_IDLE_SECONDS = 10

_REMEDY = "if it is UTF-16 or Windows-1252, save it as UTF-8"


def piped_prompt(arrays: Arrays, ranks: Ranks) -> str | None:
    """The ranks of a launcher share its input, so the first reads it and tells the others."""
    return _broadcast(_read_standard_input() if ranks.is_first else "", arrays, ranks) or None


def prompt_in_file(path: Path, arrays: Arrays, ranks: Ranks) -> str:
    """Only the first rank needs the file."""
    return _broadcast(_read_file(path) if ranks.is_first else "", arrays, ranks)


def piped_lines() -> Iterator[str]:
    """Each line of standard input as soon as it is complete, without its end."""
    if (descriptor := _standard_input()) is None:
        return
    with _open(descriptor) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_CHARACTERS + 1), ""), 1):
            yield _checked(line, "a message on standard input", first_line=number)


def _broadcast(text: str, arrays: Arrays, ranks: Ranks) -> str:
    if ranks.size == 1:
        return text
    size = upload(arrays, [len(text.encode())], "int64")
    ranks.broadcast(size)
    if not (size_bytes := int(arrays.read(size)[0])):
        return ""
    data = upload(arrays, list(text.encode().ljust(size_bytes)), "uint8")
    ranks.broadcast(data)
    return arrays.read(data).tobytes().decode()


def _standard_input() -> int | None:
    try:
        return sys.stdin.fileno()
    except (AttributeError, ValueError):  # It is closed, or is no file.
        return None


def _open(file: int | Path) -> TextIO:
    """A byte that is not UTF-8 reads as a surrogate, so that `_checked` can tell its line."""
    if isinstance(file, int):
        os.set_blocking(file, True)  # Or a pause of the writer would read as the end.
    return open(
        file, encoding="utf-8-sig", errors="surrogateescape", closefd=isinstance(file, Path)
    )


def _checked(text: str, what: str, first_line: int = 1) -> str:
    """`text` without its last line end."""
    if found := re.search("[\0\udc80-\udcff]", text):
        line = first_line + text.count("\n", 0, found.start())
        byte = "a NUL" if found[0] == "\0" else f"the byte {ord(found[0]) & 0xFF:#x}"
        raise RunnerError(f"{what} is not UTF-8 text (line {line} has {byte}): {_REMEDY}")
    if len(text) > MAX_CHARACTERS:
        raise RunnerError(f"{what} has over {MAX_CHARACTERS} characters")
    return text.removesuffix("\n")


def _read(file: int | Path, what: str) -> str:
    with _open(file) as stream:
        return _checked(stream.read(MAX_CHARACTERS + 1), what)


def _read_file(path: Path) -> str:
    what = f"the prompt file {str(path)!r}"
    try:
        prompt = _read(Path(os.path.expanduser(path)), what)
    except OSError as error:
        raise RunnerError(f"cannot read {what}: {error.strerror}") from error
    if not prompt:
        raise RunnerError(f"{what} is empty")
    return prompt


def _read_standard_input() -> str:
    """All of a pipe or a file. Nothing, from a terminal or `/dev/null`."""
    descriptor = _standard_input()
    if descriptor is None or stat.S_ISCHR(os.fstat(descriptor).st_mode):
        return ""
    if not select.select([descriptor], [], [], MAX_IDLE_SECONDS)[0]:
        print(
            f"note: nothing came on standard input in {MAX_IDLE_SECONDS} s, so the prompt is the "
            'default one; --prompt "$(COMMAND)" waits for a slow command',
            file=sys.stderr,
        )
        return ""
    if not (prompt := _read(descriptor, "the prompt on standard input")):
        print("note: standard input is empty, so the prompt is the default one", file=sys.stderr)
    return prompt
