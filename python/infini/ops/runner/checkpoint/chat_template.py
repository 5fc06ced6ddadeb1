"""Finds a checkpoint's chat template, and runs it within limits.

Jinja's sandbox bounds neither time nor memory, and one expression such as `9 ** 9 ** 9` cannot be
interrupted. So a template runs in a process of its own, `render_template.py`.
"""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infini.ops.runner.checkpoint.settings import Settings, read_text
from infini.ops.runner.checkpoint.text import Prompt, messages_of
from infini.ops.runner.errors import RunnerError

# In order of precedence. Both come before the one in `tokenizer_config.json`.
TEMPLATE_FILES = ["additional_chat_templates/default.jinja", "chat_template.jinja"]

# Processor time, not wall time, so that a busy machine refuses no template.
MAX_SECONDS = 2
MAX_MEMORY_MIB = 256
MAX_ADDED_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class ChatTemplate:
    origin: str
    source: str

    @staticmethod
    def find(folder: Path, settings: Settings) -> ChatTemplate | None:
        """`settings` is `tokenizer_config.json`."""
        for name in TEMPLATE_FILES:
            if (file := folder / name).exists():
                return ChatTemplate(str(file), read_text(file))
        stored = settings.values.get("chat_template")
        if stored is None or stored == "":
            return None
        if isinstance(stored, list):
            entries = [entry for entry in stored if isinstance(entry, dict)]
            stored = {str(entry.get("name")): entry.get("template") for entry in entries}
        if isinstance(stored, dict):
            stored = stored.get("default")
        if not isinstance(stored, str):
            raise settings.error("chat_template", 'a string, or a list with one named "default"')
        return ChatTemplate(settings.origin, stored)

    def render(self, prompts: Sequence[Prompt], variables: Mapping[str, str]) -> list[str]:
        """The text that asks for an answer to each prompt."""
        request = {
            "template": self.source,
            "conversations": [messages_of(prompt) for prompt in prompts],
            "variables": variables,
            "max_seconds": MAX_SECONDS,
            "max_memory_mib": MAX_MEMORY_MIB,
            "max_added_characters": MAX_ADDED_CHARACTERS,
        }
        command = [sys.executable, str(Path(__file__).with_name("render_template.py"))]
        child = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
        if child.returncode == 0:
            return list(json.loads(child.stdout))
        if child.returncode == -signal.SIGPROF:
            cause = f"it ran for over {MAX_SECONDS} seconds"
        else:
            lines = child.stderr.decode(errors="replace").splitlines()
            cause = lines[-1] if lines else f"its process ended with status {child.returncode}"
        raise RunnerError(
            f"the chat template in {self.origin} failed ({cause}); generate --raw runs without it"
        )
