"""Tells from `--model` what kind of checkpoint it names."""

import os
import re

from infini.ops.runner.checkpoint.folder import Checkpoint
from infini.ops.runner.checkpoint.source import Source


def open_checkpoint(model: str) -> Source:
    """A folder or `owner/name`; or for GGUF, a file or `owner/name:TAG`."""
    path = os.path.expanduser(model)
    tagged = None if os.path.exists(path) else re.fullmatch(r"(.+):([\w.-]+)", model, re.ASCII)
    if not (tagged or _is_gguf_file(path)):
        return Checkpoint(model)
    from infini.ops.runner.checkpoint.gguf import GgufCheckpoint  # Its package is slow to import.

    return GgufCheckpoint(*tagged.groups()) if tagged else GgufCheckpoint(model)


def _is_gguf_file(path: str) -> bool:
    if not os.path.isfile(path):
        return path.endswith(".gguf") and not os.path.isdir(path)
    with open(path, "rb") as file:  # Ollama's have no suffix.
        return path.endswith(".gguf") or file.read(4) == b"GGUF"
