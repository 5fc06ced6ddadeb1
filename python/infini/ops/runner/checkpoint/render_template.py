"""A script that renders a chat template with the tags, filters and names that transformers has.

It reads a JSON request (see `chat_template.py`) and writes a JSON list of texts, or fails with its
reason as the last line of standard error. It imports nothing of ours, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which chat templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _compile(source: str) -> Template:
    if "\0" in source:
        raise ValueError("it holds NUL characters, as UTF-16 does: save it as UTF-8")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(source)


def _limit_growth(size_bytes: int) -> None:
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = mapped_pages * resource.getpagesize() + size_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


def _limit_time(seconds: float) -> None:
    """With no handler, the system ends the process, even in the middle of an expression."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _render(request: dict[str, Any]) -> list[str]:
    _limit_growth(request["max_memory_mib"] << 20)
    _limit_time(request["max_seconds"])
    template = _compile(request["template"])
    names = request["variables"] | {"add_generation_prompt": True, "tools": None, "documents": None}
    texts = []
    for messages in request["conversations"]:
        text = template.render(names, messages=messages)
        given = sum(len(message["content"]) for message in messages)
        if len(text) - given > (limit := request["max_added_characters"]):
            raise ValueError(f"it added over {limit} characters to the prompt")
        if given and not text:
            raise ValueError("it gave no text")
        texts.append(text)
        _limit_time(request["max_seconds"])
    return texts


def main() -> None:
    request = json.load(sys.stdin)
    try:
        texts = _render(request)
    except MemoryError:
        sys.exit(f"it needed over {request['max_memory_mib']} MiB")
    except Exception as error:  # A template can raise anything that Python's operators do.
        sys.exit(" ".join(str(error)[:300].split()) or type(error).__name__)
    json.dump(texts, sys.stdout)


if __name__ == "__main__":
    main()
