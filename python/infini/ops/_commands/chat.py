"""Talk with a language model.

Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit
leaves. Alt-Enter begins a new line. From a pipe, each line is one message.

examples:
  infiniops chat
  infiniops chat -m model.gguf --system "Answer in French."
"""

import argparse

from infini.ops._commands import _flags

# Models that think first need thousands.
DEFAULT_MAX_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m MODEL] [--system TEXT] [options]"
    _flags.add_text(parser, "a message to open the conversation with", DEFAULT_MAX_TOKENS)
    _flags.add_model(parser)
    _flags.add_sampling(parser)


def run(arguments: argparse.Namespace) -> int:
    from infini.ops._commands._conversation import converse
    from infini.ops._commands._text_generator import TextGenerator, plain_errors
    from infini.ops.runner.devices import Ranks, choose_device

    with plain_errors():
        converse(
            TextGenerator(arguments, Ranks(choose_device(arguments.device))), DEFAULT_MAX_TOKENS
        )
    return 0
