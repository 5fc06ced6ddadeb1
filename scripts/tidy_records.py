"""Remembers which sources clang-tidy found clean, so that it reads again only what has changed.

A record holds for the content of the source and of every header that it included, and for the
settings: the command, the checks and clang-tidy's version. It names no commit, so it is right in
any clone, after any number of commits. There is one record for each source.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable
from pathlib import Path


class Records:
    def __init__(self, folder: Path, root: Path) -> None:
        """`root` is the checkout, whose own location is left out of every record."""
        self._folder, self._root = folder, root
        self._digests: dict[str, str] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def read_now(self, files: Iterable[Path]) -> None:
        """So that an edit made while clang-tidy runs is not recorded as clean."""
        for file in files:
            self._digest_of(self._relative(file))

    def is_clean(self, source: Path, settings: str) -> bool:
        try:
            record = json.loads(self._path(source).read_text())
            return bool(record["digest"] == self._digest(settings, record["files"]))
        except (FileNotFoundError, json.JSONDecodeError):
            return False

    def note_clean(self, source: Path, settings: str, make_rule: str) -> None:
        """`make_rule` lists the files that were read, as a compiler's `-MD` writes it."""
        read = shlex.split(make_rule.replace("\\\n", " ").partition(": ")[2])
        files = sorted({self._relative(file) for file in (source, *map(Path, read))})
        record = {"files": files, "digest": self._digest(settings, files)}
        self._path(source).write_text(json.dumps(record))

    def _relative(self, file: Path) -> str:
        return str(file).removeprefix(f"{self._root}/")

    def _hash(self, content: bytes) -> str:
        return hashlib.sha256(content.replace(os.fsencode(self._root), b"")).hexdigest()

    def _path(self, source: Path) -> Path:
        return self._folder / f"{source.name}-{self._hash(os.fsencode(source))[:16]}.json"

    def _digest_of(self, file: str) -> str:
        if file not in self._digests:
            self._digests[file] = self._hash((self._root / file).read_bytes())
        return self._digests[file]

    def _digest(self, settings: str, files: list[str]) -> str:
        return self._hash("\n".join([settings, *map(self._digest_of, files)]).encode())
