"""Generate text with a Llama, Qwen, Mistral, Mixtral or Granite checkpoint."""

from __future__ import annotations

import argparse
import io
import math
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from infini import ops
from infini.ops._commands import CommandError

if TYPE_CHECKING:
    from infini.ops.runner.blocks import Decoder
    from infini.ops.runner.checkpoint import Detokenizer
    from infini.ops.runner.devices.ranks import Ranks

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."


def _within(kind: type[float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"must be between {low} and {high}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own errors.
    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", action="append", help="what to answer; repeat it for a batch; default: stdin")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-tokens", type=_within(int, 1, 2**31 - 1), default=256, help="default: 256")
    add("--batch", type=_within(int, 1, 4096), default=1, help="answers to each prompt")

    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a folder, owner/name, FILE.gguf or owner/name:Q4_K_M; default: %(default)s",
    )
    add("--random-weights", metavar="SHAPE", help="a config.json, or a preset such as llama-3-8b")

    add = parser.add_argument_group("placement").add_argument
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the checkpoint's")
    add(
        "--quantize",
        metavar="FORMAT",
        help="int4, int8, fp8, q8_0 or q4_0: round the weights as they load",
    )
    add("--tensor-parallel", action="store_true", help="shard over the ranks of torchrun")

    add = parser.add_argument_group(
        "sampling", "Defaults come from the checkpoint's generation_config.json, else greedy."
    ).add_argument
    add("--temperature", type=_within(float, 0, 1e6), help="0 is greedy")
    add("--top-k", type=_within(int, 0, 2**31 - 1), help="0 keeps every token")
    add("--top-p", type=_within(float, 0, 1), help="1 keeps every token")
    add("--repetition-penalty", type=_within(float, 1e-6, 1e6), help="1 is none")
    add("--ignore-generation-config", action="store_true", help="but for its end tokens")
    add("--seed", type=_within(int, 0, 2**63 - 1), help="default: a fresh one")


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from infini.ops.runner.devices import join
    from infini.ops.runner.errors import RunnerError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        # What overflows on the host shows in the logits, which the engine reports in one line.
        with np.errstate(all="ignore"), join(arguments.device, arguments.tensor_parallel) as ranks:
            _generate(arguments, ranks)
    except (RunnerError, ops.Error) as error:
        raise CommandError(error) from error
    except MemoryError as error:
        raise CommandError(f"out of memory: {error}") from error
    return 0


def _generate(arguments: argparse.Namespace, ranks: Ranks) -> None:
    from infini.ops.runner.checkpoint import (
        GenerationConfig,
        RandomWeights,
        Source,
        open_checkpoint,
    )
    from infini.ops.runner.devices import arrays_for
    from infini.ops.runner.engine import Engine, room_to_generate
    from infini.ops.runner.models import build_model
    from infini.ops.runner.piped_prompt import piped_prompt

    source: Source
    if arguments.random_weights is None:
        source = open_checkpoint(arguments.model)
    else:
        source = RandomWeights(arguments.random_weights)

    model = build_model(source, ranks, arguments.quantize)
    text = source.text()
    arrays = arrays_for(ranks)
    asked = arguments.prompt or [piped_prompt(arrays, ranks) or DEFAULT_PROMPT]
    prompts = text.encode_batch(asked, chat=not arguments.raw)
    prompts = [prompt for prompt in prompts for _ in range(arguments.batch)]
    max_tokens = min(arguments.max_tokens, room_to_generate(model.config, prompts))
    generation = GenerationConfig() if arguments.ignore_generation_config else source.generation
    sampling = generation.sampling(
        arguments.temperature,
        arguments.top_k,
        arguments.top_p,
        arguments.repetition_penalty,
        secrets.randbits(63) if arguments.seed is None else arguments.seed,
    )

    model.load(source, arrays, arguments.dtype)
    engine = Engine(model, arrays, ranks, prompts, max_tokens, sampling)

    end_tokens = text.end_tokens | source.generation.end_tokens
    steps = engine.generate(end_tokens)
    if not ranks.is_first:
        for _ in steps:
            pass
        return
    summary = _stream(steps, [text.decoder(prompt) for prompt in prompts], end_tokens)
    if max_tokens < arguments.max_tokens:
        print(f"note: the model's context leaves room for {max_tokens} tokens", file=sys.stderr)
    prompt_tokens = sum(map(len, prompts))
    place = ", ".join([ranks.device, model.dtype, *_formats(model, arguments.quantize)])
    print(f"[{place}] {prompt_tokens} prompt tokens {summary}", file=sys.stderr)


def _formats(model: Decoder, quantize: str | None) -> list[str]:
    """The packed formats in use. Prints a note if `quantize` could not take every matrix."""
    formats = [matrix.format for matrix in model.scope.weights.quantized_matrices()]
    if quantize and (left := formats.count(None)):
        print(
            f"note: {left} of {len(formats)} matrices stay in {model.dtype}, "
            f"because {quantize} needs a multiple of 32 inputs",
            file=sys.stderr,
        )
    return sorted({format for format in formats if format})


def _stream(
    steps: Iterator[dict[int, int]], decoders: list[Detokenizer], end_tokens: frozenset[int]
) -> str:
    """Prints the first sequence as it comes and the others at the end. Returns the timings."""
    batch = len(decoders)
    answers = [""] * batch
    decoded = 0
    start = time.perf_counter()
    first = last = math.nan
    for tokens in steps:
        last = time.perf_counter()
        if math.isnan(first):
            first = last
        else:
            decoded += len(tokens)
        for sequence, token in tokens.items():
            piece = "" if token in end_tokens else decoders[sequence](token)
            if sequence == 0:
                print(piece, end="", flush=True)
            else:
                answers[sequence] += piece
    print(decoders[0].finish(), flush=True)
    for sequence in range(1, batch):
        answer = answers[sequence] + decoders[sequence].finish()
        print(f"--- {sequence + 1} of {batch} ---\n{answer}", flush=True)

    summary = f"in {first - start:.2f} s; {batch + decoded} generated"
    return summary + (f" at {decoded / (last - first):.1f} tokens/s" if decoded else "")
