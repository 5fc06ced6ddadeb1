"""Between text and tokens: the tokenizer and the chat template."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from infini.ops.runner.checkpoint.settings import Settings, read_text
from infini.ops.runner.errors import RunnerError

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class Text(Protocol):
    end_tokens: frozenset[int]

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt becomes a user's message, if the model has a chat template."""

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token of a sequence to the whole characters it completes."""


class TokenizerText:
    """The `Text` of a checkpoint's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        definition = read_text(folder / "tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # It raises nothing narrower.
            raise RunnerError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from error
        # Left over from training, these would silently cut or pad the prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        self._settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        token_map = Settings.read(folder / "special_tokens_map.json", optional=True)
        self._special_tokens = _special_tokens(token_map) | _special_tokens(self._settings)
        end = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        self.end_tokens: frozenset[int] = frozenset([] if end is None else [end])

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise RunnerError(f"the prompt is not UTF-8 at character {error.start}") from error
        template = self._chat_template() if chat else None
        if template is not None:
            prompt = self._render(template, prompt)
        # A template writes the special tokens itself.
        return list(self._tokenizer.encode(prompt, add_special_tokens=template is None).ids)

    def decoder(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def _chat_template(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").exists():
            return read_text(file)
        template = self._settings.values.get("chat_template")
        if template is None or isinstance(template, str):
            return template or None
        for entry in template if isinstance(template, list) else []:
            match entry:
                case {"name": "default", "template": str(default)}:
                    return default
        raise self._settings.error("chat_template", 'a string, or a list with one named "default"')

    def _render(self, template: str, prompt: str) -> str:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            return sandbox.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=lambda pattern: datetime.now().strftime(pattern),
                **self._special_tokens,
            )
        except Exception as error:  # A template can raise anything that Python's operators do.
            raise RunnerError(
                f"the chat template in {self._folder} failed ({error}); --raw runs without it"
            ) from error


def _special_tokens(settings: Settings) -> dict[str, str]:
    """`bos_token` and its kin, each saved as a string or as an object with a `content`."""
    tokens = {}
    for key, value in settings.values.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            tokens[key] = content
    return tokens


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which chat templates do not expect."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
