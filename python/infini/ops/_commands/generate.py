"""Answer a prompt with a language model.

The answer streams to standard output; notes and timings go to standard error.

examples:
  infiniops generate -p "Why is the sky blue?"
  infiniops generate -m model.gguf -f question.txt -n 1000
  git diff | infiniops generate --system "Describe this change."
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

from infini.ops._commands import CommandError, _flags
from infini.ops._commands._flags import DEFAULT_MODEL as DEFAULT_MODEL
from infini.ops._commands._terminal import report

if TYPE_CHECKING:
    from infini.ops._commands._text_generator import TextGenerator

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."
DEFAULT_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m MODEL] [-p TEXT | -f FILE] [-n N] [options]"
    prompt_help = "what to answer (default: standard input); repeat it for a batch"
    add = _flags.add_text(parser, prompt_help, DEFAULT_MAX_TOKENS).add_argument
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add(
        "--batch",
        type=_flags.within(int, 1, 4096),
        default=1,
        metavar="N",
        help="how many answers to each prompt (default: 1)",
    )
    add = _flags.add_model(parser).add_argument
    add("--tensor-parallel", action="store_true", help="shard the model over the ranks of torchrun")
    _flags.add_sampling(parser)

    # Scripts rely on these abbreviations, which other flags begin with too.
    add = partial(parser.add_argument, help=argparse.SUPPRESS)
    add("--p", "--pr", "--pro", "--prom", "--promp", action="append", dest="prompt")
    add("--s", type=_flags.seed, dest="seed")


def run(arguments: argparse.Namespace) -> int:
    from infini.ops._commands._text_generator import TextGenerator, plain_errors
    from infini.ops.runner.devices import join

    if arguments.raw and arguments.system is not None:
        raise CommandError("--system needs the chat template, which --raw leaves out")
    with plain_errors(), join(arguments.device, arguments.tensor_parallel) as ranks:
        _generate(TextGenerator(arguments, ranks), arguments)
    return 0


def _generate(generator: TextGenerator, arguments: argparse.Namespace) -> None:
    from infini.ops.runner.checkpoint import Message, Prompt
    from infini.ops.runner.engine import Engine
    from infini.ops.runner.piped_prompt import piped_prompt

    arrays, ranks = generator.arrays, generator.ranks
    asked: list[Prompt] = [
        [*generator.system, Message(role="user", content=text)] if generator.system else text
        for text in generator.prompts or [piped_prompt(arrays, ranks) or DEFAULT_PROMPT]
    ]
    prompts = generator.text.encode_batch(asked, chat=not arguments.raw)
    prompts = [prompt for prompt in prompts for _ in range(arguments.batch)]
    max_tokens = generator.max_tokens(prompts)

    generator.load()
    engine = Engine(generator.model, arrays, ranks, prompts, max_tokens, generator.sampling)
    answers = [generator.new_answer(prompt) for prompt in prompts]
    timings = generator.stream(partial(engine.generate, generator.end_tokens), answers)
    if ranks.is_first:
        generator.note_limit(max_tokens, answers, DEFAULT_MAX_TOKENS)
        report(f"[{generator.placement()}] {sum(map(len, prompts))} prompt tokens {timings}")
