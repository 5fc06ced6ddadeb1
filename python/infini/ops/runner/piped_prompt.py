"""The prompt that is piped to standard input."""

import io
import os
import select
import stat
import sys

from infini.ops.runner.devices import Arrays, Ranks, upload
from infini.ops.runner.errors import RunnerError

MAX_CHARACTERS = 1 << 22
# A slow writer looks the same as a parent that leaves the pipe open and never writes.
MAX_IDLE_SECONDS = 10


def piped_prompt(arrays: Arrays, ranks: Ranks) -> str | None:
    """The ranks of a launcher share its input, so the first reads it and tells the others."""
    text = _read_standard_input() if ranks.is_first else ""
    if ranks.size == 1:
        return text or None
    size = upload(arrays, [len(text.encode())], "int64")
    ranks.broadcast(size)
    if not (size_bytes := int(arrays.read(size)[0])):
        return None
    data = upload(arrays, list(text.encode().ljust(size_bytes)), "uint8")
    ranks.broadcast(data)
    return arrays.read(data).tobytes().decode()


def _read_standard_input() -> str:
    """All of a pipe or a file but its last line end. Nothing, from a terminal or `/dev/null`."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):  # It is closed, or is no file.
        return ""
    if stat.S_ISCHR(os.fstat(descriptor).st_mode):
        return ""
    if not select.select([descriptor], [], [], MAX_IDLE_SECONDS)[0]:
        print(
            f"note: nothing came on standard input in {MAX_IDLE_SECONDS} s, so the prompt is the "
            'default one; --prompt "$(COMMAND)" waits for a slow command',
            file=sys.stderr,
        )
        return ""
    os.set_blocking(descriptor, True)  # Or a pause of the writer would read as the end.
    try:
        with open(descriptor, encoding="utf-8-sig", closefd=False) as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise RunnerError(f"the prompt on standard input is not UTF-8: {error}") from error
    if len(text) > MAX_CHARACTERS:
        raise RunnerError(f"the prompt on standard input has over {MAX_CHARACTERS} characters")
    if "\0" in text:
        raise RunnerError("the prompt on standard input is not UTF-8 text: it holds NUL characters")
    if not (prompt := text.removesuffix("\n")):
        print("note: standard input is empty, so the prompt is the default one", file=sys.stderr)
    return prompt
