"""Reading a checkpoint's text and JSON files, with errors that name the file and the key."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from infini.ops.runner.errors import RunnerError

T = TypeVar("T")

_MAX_NUMBER = 3.4e38  # Operators take them as fp32.


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RunnerError(f"{path} is not UTF-8 text: {error}") from error


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key set to null counts as absent."""

    origin: str
    values: dict[str, Any]

    @staticmethod
    def read(path: Path, *, optional: bool = False) -> Settings:
        if optional and not path.exists():
            return Settings(str(path), {})
        try:
            values = json.loads(path.read_bytes())
        except FileNotFoundError as error:
            raise RunnerError(f"{path} is missing") from error
        except (ValueError, RecursionError) as error:
            raise RunnerError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise RunnerError(f"{path} must hold a JSON object, got {values!r:.40}")
        return Settings(str(path), values)

    def with_defaults(self, defaults: Mapping[str, object]) -> Settings:
        """For the keys that are left out. As in transformers, one set to null does not take it."""
        return Settings(self.origin, {**defaults, **self.values})

    def with_values(self, values: Mapping[str, object]) -> Settings:
        return Settings(self.origin, {**self.values, **values})

    def without(self, *keys: str) -> Settings:
        return Settings(self.origin, {k: v for k, v in self.values.items() if k not in keys})

    def error(self, key: str, expectation: str) -> RunnerError:
        got = json.dumps(self.values[key], ensure_ascii=False) if key in self.values else "nothing"
        return RunnerError(f"{self.origin}: {key} must be {expectation}, got {got:.120}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def count(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1
    ) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum or value % 1:
            raise self.error(key, f"an integer from {minimum} to {maximum}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= _MAX_NUMBER or not (value or zero):
            raise self.error(key, f"a number {'from' if zero else 'above'} 0, up to {_MAX_NUMBER}")
        return float(value)

    def flag(self, key: str, *, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if not isinstance(value, str | None):
            raise self.error(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not (isinstance(value, list) and {*map(type, value)} <= {str}):
            raise self.error(key, "a list of strings")
        return value

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        if not (isinstance(value, list) and all(type(each) is int for each in value)):
            raise self.error(key, "a list of integers")
        return value

    def numbers(self, key: str, count: int) -> list[float]:
        value = self.values.get(key)
        if not (
            isinstance(value, list) and len(value) == count and {*map(type, value)} <= {int, float}
        ):
            raise self.error(key, f"a list of {count} numbers")
        return value

    def choice(self, key: str, supported: tuple[T, ...], default: T | None = None) -> T:
        value = self._get(key, default)
        if value not in supported:
            raise self.error(key, " or ".join(json.dumps(option) for option in supported))
        return supported[supported.index(value)]

    def any_case(self, key: str, supported: tuple[str, ...], default: str | None = None) -> str:
        """A `choice` whose writers differ in their use of capitals."""
        value = str(self.values.get(key)).lower()
        found = next((option for option in supported if option.lower() == value), None)
        return found or self.choice(key, supported, default)

    def require(self, **implemented: object) -> None:
        """Refuses each key that is set to another value than the one given."""
        for key, value in implemented.items():
            self.choice(key, (value,), value)

    def section(self, key: str) -> Settings:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return Settings(f"{self.origin}: {key}", value)

    def token_ids(self, key: str) -> frozenset[int]:
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
            raise self.error(key, "a token id or a list of them")
        return frozenset(map(int, ids))
