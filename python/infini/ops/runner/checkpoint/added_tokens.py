"""The tokens that are matched whole. Up to four files list them; this is transformers' precedence.

If `tokenizer_config.json` has `added_tokens_decoder`, the two older files are not read. Otherwise
`special_tokens_map.json` overrides its standard names, such as `bos_token`, and adds to its others.
Tokens with an id then come from `added_tokens.json` and, over that, from `tokenizer.json`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from infini.ops.runner.checkpoint.settings import Settings

TOKEN_MAP_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"

# Tokens that the vocabulary lacks get their ids in this order.
_STANDARD_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class AddedTokens:
    numbered: dict[int, AddedToken]
    named: dict[str, AddedToken]  # `bos_token` and its kin, which a chat template can use.
    unnamed: list[AddedToken]

    @staticmethod
    def read(folder: Path, settings: Settings, stored: Mapping[int, AddedToken]) -> AddedTokens:
        """`settings` is `tokenizer_config.json`, and `stored` the tokens of `tokenizer.json`."""
        if "added_tokens_decoder" in settings.values:
            numbered = _numbered(settings.section("added_tokens_decoder"))
            return AddedTokens(numbered, _named(settings), _unnamed(settings))

        token_map = Settings.read(folder / TOKEN_MAP_FILE, optional=True)
        standard = {key: token_map.values[key] for key in token_map.values.keys() & _STANDARD_NAMES}
        origin = f"{settings.origin} or {TOKEN_MAP_FILE}"
        merged = Settings(origin, token_map.values | settings.values | standard)
        named = _named(merged)
        # Here transformers overlooks other names, and the objects in `tokenizer_config.json`.
        special = [settings.values.get(key) for key in _STANDARD_NAMES if key not in standard]
        special += [named[key].content for key in standard if key in named]
        special += [token.content for token in _unnamed(settings)]
        ids = Settings.read(folder / ADDED_TOKENS_FILE, optional=True)
        numbered = {
            ids.count(text, minimum=0): AddedToken(
                text, special=text in special, normalized=text not in special
            )
            for text in ids.values
        }
        return AddedTokens({**numbered, **stored}, named, _unnamed(settings, token_map))

    def add_to(self, tokenizer: Tokenizer) -> None:
        tokens = [self.numbered[index] for index in sorted(self.numbered)]
        present = [*tokens, *tokenizer.get_added_tokens_decoder().values()]
        known = {token.content for token in present}
        tokens += [token for token in dict.fromkeys(self.special()) if token.content not in known]
        named = {token.content for token in self.named.values()}
        for token in tokens:
            if token.content in named:
                token.special = True
        tokenizer.add_tokens(tokens)

    def special(self) -> list[AddedToken]:
        return [*self.named.values(), *self.unnamed]


def _is_token(value: object) -> bool:
    """A token is saved as a string, or as an object with a `content`."""
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _token(settings: Settings, key: str, value: Any) -> AddedToken:
    if not _is_token(value):
        raise settings.error(key, "a token: a string, or an object with a content")
    if isinstance(value, str):
        return AddedToken(value, special=True)
    entry = Settings(f"{settings.origin}: {key}", value)
    options = {option: entry.flag(option) for option in _OPTIONS if entry.has(option)}
    return AddedToken(value["content"], **options)


def _numbered(section: Settings) -> dict[int, AddedToken]:
    for key in section.values:
        if not key.isdecimal():
            raise section.error(key, "under a token's id")
    return {int(key): _token(section, key, value) for key, value in section.values.items()}


def _named(settings: Settings) -> dict[str, AddedToken]:
    values = dict.fromkeys(_STANDARD_NAMES)
    values |= {key: value for key, value in settings.values.items() if key.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.values.get(key), dict):
            values |= settings.values[key]
    return {key: _token(settings, key, value) for key, value in values.items() if _is_token(value)}


def _unnamed(*files: Settings) -> list[AddedToken]:
    """The first list, under the present key or the older one. An object there has named tokens."""
    for file in files:
        key = "extra_special_tokens"
        if key not in file.values:
            key = "additional_special_tokens"
        if isinstance(values := file.values.get(key), list):
            return [_token(file, key, value) for value in values]
    return []
