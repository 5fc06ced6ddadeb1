"""What `generate` and `chat` both do: set a model up from the flags, and stream its answers."""

import argparse
import io
import math
import secrets
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from infini import ops
from infini.ops._commands import CommandError
from infini.ops._commands._flags import NO_LIMIT
from infini.ops._commands._terminal import report, show
from infini.ops.runner.answer import Answer
from infini.ops.runner.checkpoint import (
    GenerationConfig,
    Message,
    RandomWeights,
    Source,
    open_checkpoint,
)
from infini.ops.runner.devices import Ranks, arrays_for
from infini.ops.runner.engine import room_to_generate
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.models import build_model
from infini.ops.runner.piped_prompt import prompt_in_file


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns what the user can mend into a `CommandError`."""
    try:
        # What overflows on the host shows in the logits, which the engine reports in one line.
        with np.errstate(all="ignore"):
            yield
    except (RunnerError, ops.Error) as error:
        raise CommandError(error) from error
    except MemoryError as error:
        raise CommandError(f"out of memory: {error}") from error


class TextGenerator:
    """Making one checks the flags and the checkpoint's settings. Only `load` fetches weights."""

    def __init__(self, arguments: argparse.Namespace, ranks: Ranks) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._arguments, self.ranks, self.arrays = arguments, ranks, arrays_for(ranks)
        self.prompts: list[str] = [
            prompt_in_file(prompt, self.arrays, ranks) if isinstance(prompt, Path) else prompt
            for prompt in arguments.prompt or []
        ]
        has_system = arguments.system is not None
        self.system = [Message(role="system", content=arguments.system)] if has_system else []

        self._source: Source
        if arguments.random_weights is None:
            self._source = open_checkpoint(arguments.model)
        else:
            self._source = RandomWeights(arguments.random_weights)
        self.model = build_model(self._source, ranks, arguments.quantize)
        self.text = self._source.text()

        advised = self._source.generation
        self.end_tokens = self.text.end_tokens | advised.end_tokens
        generation = GenerationConfig() if arguments.ignore_generation_config else advised
        self._stops = [*arguments.stop, *generation.stop_strings()]
        self.sampling = replace(generation, end_tokens=self.end_tokens).sampling(
            arguments.temperature,
            arguments.top_k,
            arguments.top_p,
            arguments.repetition_penalty,
            secrets.randbits(63) if arguments.seed is None else arguments.seed,
            min_p=arguments.min_p,
            frequency_penalty=arguments.frequency_penalty,
            presence_penalty=arguments.presence_penalty,
        )

    def load(self) -> None:
        self.model.load(self._source, self.arrays, self._arguments.dtype)

    def max_tokens(self, prompts: Sequence[Sequence[int]]) -> int:
        room, asked = room_to_generate(self.model.config, prompts), self._arguments.max_tokens
        return room if asked == NO_LIMIT else min(room, int(asked))

    def new_answer(self, prompt: Sequence[int]) -> Answer:
        return Answer(self.text, prompt, self.end_tokens, self._stops)

    def stream(
        self,
        generate: Callable[[Container[int]], Iterator[dict[int, int]]],
        answers: Sequence[Answer],
    ) -> str:
        """Prints the first answer as it comes and the others at the end. Returns the timings.

        `generate` gets the sequences that have stopped. Every rank must follow the text for that.
        """
        write = show if self.ranks.is_first else lambda _: None
        texts: list[list[str]] = [[] for _ in answers]
        stopped: set[int] = set()
        decoded = 0
        start = time.perf_counter()
        first = last = math.nan
        for tokens in generate(stopped):
            last = time.perf_counter()
            if math.isnan(first):
                first = last
            else:
                decoded += len(tokens)
            for sequence, token in tokens.items():
                (texts[sequence].append if sequence else write)(answers[sequence].add(token))
                if answers[sequence].has_ended:
                    stopped.add(sequence)
        for sequence, answer in enumerate(answers):
            heading = f"--- {sequence + 1} of {len(answers)} ---\n" if sequence else ""
            write(f"{heading}{''.join(texts[sequence])}{answer.finish()}\n")

        summary = f"in {first - start:.2f} s; {len(answers) + decoded} generated"
        return summary + (f" at {decoded / (last - first):.1f} tokens/s" if decoded else "")

    def note_limit(self, max_tokens: int, answers: Sequence[Answer], default: int) -> None:
        """Says what cut an answer short, unless it was the length that the user asked for."""
        if all(answer.has_ended for answer in answers):
            return
        if max_tokens != self._arguments.max_tokens:
            report(f"note: the model's context leaves room for {max_tokens} tokens")
        elif max_tokens == default:
            report(f"note: the answer was cut at {max_tokens} tokens; --max-tokens allows more")

    def placement(self) -> str:
        """The device, dtype and packed formats. Notes if `--quantize` left some matrices out."""
        quantize, dtype = self._arguments.quantize, self.model.dtype
        formats = [matrix.format for matrix in self.model.scope.weights.quantized_matrices()]
        if quantize and (left := formats.count(None)):
            report(
                f"note: {left} of {len(formats)} matrices stay in {dtype}, "
                f"because {quantize} needs a multiple of 32 inputs"
            )
        return ", ".join([self.ranks.device, dtype, *sorted({each for each in formats if each})])
