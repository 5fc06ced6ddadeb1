"""Prints what each choice of `quantize` costs a model in perplexity.

The text is the part of the language reference that Python ships for `help()`, so it differs a
little between Python's versions.
"""

import argparse
import math
import platform
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from infini.ops._commands.generate import DEFAULT_MODEL
from infini.ops.transformers import accelerate

TOPICS = ("objects", "execmodel", "types")
WINDOW_TOKENS = 1024


@torch.no_grad()
def score(name: str, quantize: str | None, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each place. Each window starts afresh."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    torch.nn.Module.to(model, windows.device)
    accelerate(model, quantize=quantize)
    losses, likeliest = [], []
    for window in windows[:, None]:
        out = model(window, labels=window, use_cache=False)
        losses.append(out.loss.item())
        likeliest.append(out.logits.argmax(-1))
    return math.exp(sum(losses) / len(losses)), torch.cat(likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("choices", nargs="*", default=["fp8", "int8", "int4"], help="values of quantize")
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--windows", type=int, default=4, choices=range(1, 9), help=f"of {WINDOW_TOKENS} tokens")
    arguments = parser.parse_args()

    logging.disable_progress_bar()
    text = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    windows = torch.tensor(tokens, device=arguments.device).unfold(0, WINDOW_TOKENS, WINDOW_TOKENS)
    windows = windows[: arguments.windows]
    print(f"{arguments.model}, {windows.numel()} tokens of Python {platform.python_version()}")

    perplexity, reference = score(arguments.model, None, windows)
    print(f"{'bf16':20} {perplexity:7.2f}", flush=True)
    for choice in arguments.choices:
        perplexity, likeliest = score(arguments.model, choice, windows)
        same = (likeliest == reference).float().mean().item()
        print(f"{choice:20} {perplexity:7.2f}  the same likeliest token: {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
