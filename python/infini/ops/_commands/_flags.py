"""The flags that `generate` and `chat` share."""

import argparse
from collections.abc import Callable
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_LIMIT = -1
_MAX_INT32 = 2**31 - 1


def within(kind: type[float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} between {low} and {high}, got {text!r}")

    return parse


def _token_limit(text: str) -> float:
    return NO_LIMIT if text == str(NO_LIMIT) else within(int, 1, _MAX_INT32)(text)


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


seed = within(int, 0, 2**63 - 1)


def add_text(
    parser: argparse.ArgumentParser, prompt_help: str, max_tokens: int
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompt and answer")
    add = group.add_argument
    add("-p", "--prompt", action="append", metavar="TEXT", help=prompt_help)
    add(
        "-f",
        "--prompt-file",
        action="append",
        dest="prompt",
        type=Path,
        metavar="FILE",
        help="the same, from a UTF-8 file",
    )
    add("--system", metavar="TEXT", help="a system message, which comes before the user's")
    add(
        "-n",
        "--max-tokens",
        type=_token_limit,
        default=max_tokens,
        metavar="N",
        help=f"the longest answer (default: %(default)s); {NO_LIMIT} is all of the context",
    )
    add(
        "--stop",
        action="append",
        default=[],
        type=_stop_string,
        metavar="TEXT",
        help="end the answer before this text; may be repeated",
    )
    return group


def add_model(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "-m",
        "--model",
        default=DEFAULT_MODEL,
        help="a folder, FILE.gguf, or from the Hugging Face hub owner/name or owner/name:Q4_K_M "
        "(default: %(default)s)",
    )
    add(
        "--random-weights",
        metavar="SHAPE",
        help="measure speed with no download: a config.json, or a preset such as llama-3-8b",
    )
    add = group.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        metavar="DTYPE",
        help="float32, float16 or bfloat16 (default: the checkpoint's)",
    )
    add(
        "--quantize",
        metavar="FORMAT",
        help="round the weights as they load: int4, int8, fp8, q8_0 or q4_0",
    )
    return group


def add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling", "The defaults are the checkpoint's. If it has none, the likeliest token wins."
    ).add_argument
    share, penalty = within(float, 0, 1), within(float, -1e6, 1e6)
    add(
        "--temperature",
        type=within(float, 0, 1e6),
        metavar="T",
        help="higher is more varied; 0 always takes the likeliest token",
    )
    add(
        "--top-k",
        type=within(int, 0, _MAX_INT32),
        metavar="K",
        help="keep the K likeliest tokens; 0 keeps all",
    )
    add(
        "--top-p",
        type=share,
        metavar="P",
        help="keep the likeliest tokens that add up to P; 1 keeps all",
    )
    add(
        "--min-p",
        type=share,
        metavar="P",
        help="keep tokens at least P times as likely as the best; 0 keeps all",
    )
    add(
        "--repetition-penalty",
        type=within(float, 1e-6, 1e6),
        metavar="R",
        help="above 1, discourage the tokens of the prompt and the answer",
    )
    add(
        "--frequency-penalty",
        type=penalty,
        default=0.0,
        metavar="F",
        help="lower a token's logit by F for each time that the answer has it",
    )
    add(
        "--presence-penalty",
        type=penalty,
        default=0.0,
        metavar="F",
        help="lower a token's logit by F if the answer has it",
    )
    add("--seed", type=seed, metavar="N", help="make sampling repeatable (default: a fresh one)")
    add(
        "--ignore-generation-config",
        action="store_true",
        help="take none of the checkpoint's defaults but its end tokens",
    )
