"""The command line. Each public module here is a command, and its docstring is the help.

A command defines `add_arguments(parser)` and `run(arguments) -> int`. All of them are imported to
build the parser, so each imports what is heavy inside `run`.
"""

import argparse
import importlib
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from functools import partial

from infini import ops
from infini.ops._commands._terminal import report


class CommandError(Exception):
    """A failure the user can mend, shown as one line with no traceback."""


def _parser() -> argparse.ArgumentParser:
    formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=28)
    parser = argparse.ArgumentParser(
        prog="infiniops",
        description="Fast operators for LLM inference, and a small engine that runs on them.",
        epilog="To begin, try `infiniops chat`. Each command has its own --help.",
        formatter_class=formatter,
    )
    parser.add_argument("--version", action="version", version=f"infiniops {ops.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for entry in pkgutil.iter_modules(__path__):
        if entry.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{entry.name}")
        command = commands.add_parser(
            entry.name.replace("_", "-"),
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=formatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


def _attach_dashed_values(words: Sequence[str]) -> list[str]:
    """argparse would take the text in `--stop ---` or `--prompt "-n is?"` for another flag."""
    attached: list[str] = []
    for word in words:
        is_flag = re.fullmatch(r"--|--?[a-zA-Z]\S*|--[\w-]+=.*", word, re.DOTALL)
        follows_flag = attached and re.fullmatch(r"--[a-z][\w-]*|-p", attached[-1])
        if word.startswith("-") and follows_flag and not is_flag:
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments, unknown = parser.parse_known_args(_attach_dashed_values(words))
    if unknown:
        import difflib

        parser = getattr(arguments, "parser", parser)
        flags = re.findall(r"--[a-z-]+", parser.format_help())
        close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}?" if close else "--help lists the flags"
        parser.error(f"unrecognized arguments: {' '.join(map(repr, unknown))}; {hint}")
    if "run" not in arguments:
        parser.exit(2, parser.format_help())
    return arguments


def _drop_unwritable_output() -> None:
    """Keeps the flush at exit from failing too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        status = int(arguments.run(arguments))
        print(end="", flush=True)  # A full disk shows now, not as the interpreter exits.
        return status
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader left, as `head` does.
        _drop_unwritable_output()
        return 128 + signal.SIGPIPE
    except (CommandError, OSError) as error:
        _drop_unwritable_output()
        report(f"error: {error}")
        return 1
