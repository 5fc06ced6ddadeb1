"""The regular expressions with which a config names modules."""

import json
import re
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.errors import RunnerError

MAX_SECONDS = 5
_PLAIN_NAME = re.compile(r"[\w.]+")


class Patterns:
    """Python's own expressions, as their writers use. One can backtrack for years, so compiling
    and all matching share `MAX_SECONDS` of processor time."""

    def __init__(self, settings: Settings, key: str, expressions: Sequence[str]) -> None:
        self._place = f"{settings.origin}: {key}"
        self._seconds_left = float(MAX_SECONDS)
        with self._limited(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._all = list(enumerate(map(self._compile, expressions)))
            # Hundreds of names may meet 30,000 experts' modules, so one match rules them all out.
            names = dict.fromkeys(filter(_PLAIN_NAME.fullmatch, expressions))
            self._any_name = re.compile("|".join(names))
            self._not_names = [(i, each) for i, each in self._all if each.pattern not in names]

    def first_match(self, name: str) -> int | None:
        """The index of the first expression that matches the start of `name`."""
        if not self._all:
            return None
        with self._limited():
            candidates = self._all if self._any_name.match(name) else self._not_names
            return next((i for i, each in candidates if each.match(name)), None)

    def match(self, name: str) -> bool:
        return self.first_match(name) is not None

    def _compile(self, expression: str) -> re.Pattern[str]:
        try:
            return re.compile(expression)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise RunnerError(
                f"{self._place} must hold regular expressions, got {json.dumps(expression):.120} "
                f"({error})"
            ) from error

    def _give_up(self, *_: object) -> None:
        raise RunnerError(f"{self._place} has patterns that take over {MAX_SECONDS} s to match")

    @contextmanager
    def _limited(self) -> Iterator[None]:
        # Only a signal interrupts a match, and only the main thread gets signals.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._seconds_left <= 0:
            self._give_up()
        start, handler = time.thread_time(), signal.signal(signal.SIGVTALRM, self._give_up)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds_left)
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
            self._seconds_left -= time.thread_time() - start
