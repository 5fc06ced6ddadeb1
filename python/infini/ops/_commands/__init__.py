"""The command line. Each module here is a command, and its docstring is the help.

A command defines `add_arguments(parser)` and `run(arguments) -> int`. All of them are imported to
build the parser, so each imports what is heavy inside `run`.
"""

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence


class CommandError(Exception):
    """A failure the user can mend, shown as one line with no traceback."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m infini.ops", description="Operators for LLM inference."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            entry.name.replace("_", "-"), help=summary, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _drop_unwritable_output() -> None:
    """Keeps the flush at exit from failing too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    try:
        arguments = _parser().parse_args(argv)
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
        print("error:", " ".join(str(error).split("\n")), file=sys.stderr)
        return 1
