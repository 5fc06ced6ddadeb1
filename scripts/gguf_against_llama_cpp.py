"""Compares our prompt ids and perplexity on GGUF files with those of llama.cpp, on the CPU.

Its `llama-tokenize` and `llama-perplexity` must be on the path. As there, the second half of each
window is scored. The text is from the language reference that Python ships for `help()`.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np

from infini.ops.runner.blocks import Decoder
from infini.ops.runner.blocks.state import PAGE_SIZE, Capacity
from infini.ops.runner.blocks.step import Prefill
from infini.ops.runner.checkpoint import open_checkpoint
from infini.ops.runner.devices import NumpyArrays, Ranks
from infini.ops.runner.models import load_weights

WINDOW = 512
# Numbers, code and runs of spaces are in the reference. Other scripts are not.
TEXT = topics["types"] + "Grüße, 世界! Привет 🙂 it's 12345.678"
MOST_DIFFERENCE = 0.01


def mean_loss(model: Decoder, window: list[int]) -> float:
    arrays, pages, positions = NumpyArrays(), WINDOW // PAGE_SIZE, np.arange(WINDOW)
    ends = np.array([0, WINDOW], np.int32)
    step = Prefill(
        tokens=np.array(window, np.int32),
        positions=positions,
        slots=positions,
        block_table=np.arange(pages, dtype=np.int32)[None],
        query_offsets=ends,
        key_offsets=ends,
        length=WINDOW,
        sequence=0,
    )
    state = model.new_state(arrays, Capacity(1, WINDOW, pages))
    logits = arrays.zeros((WINDOW // 2, model.config.vocab_size), model.dtype)
    model.forward(step, model.new_buffers(arrays, WINDOW), state, logits)
    scores, targets = logits[:-1].astype(np.float64), window[WINDOW // 2 + 1 :]
    return float(np.mean(np.log(np.exp(scores).sum(1)) - scores[range(len(targets)), targets]))


def llama_cpp(tool: str, path: str, *options: str) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(TEXT, end="", file=file, flush=True)
        command = [f"llama-{tool}", "-m", path, "-f", file.name, "--no-escape", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True)


def agrees(path: str, windows: int) -> bool:
    source = open_checkpoint(path)
    ids = source.text().encode(TEXT, chat=False)
    has_same_ids = ids == json.loads(llama_cpp("tokenize", path, "--ids").stdout)

    model = load_weights(source, NumpyArrays(), Ranks())
    start = source.text().encode("", chat=False)  # The BOS token, which begins each window.
    pieces = [start + ids[i * WINDOW + len(start) : (i + 1) * WINDOW] for i in range(windows)]
    ours = math.exp(sum(mean_loss(model, piece) for piece in pieces) / windows)
    report = llama_cpp("perplexity", path, "-c", str(WINDOW), "--chunks", str(windows))
    theirs = float(re.findall(r"PPL = ([\d.]+)", report.stdout + report.stderr)[-1])
    print(
        f"{path}: {len(ids)} ids, {'the same' if has_same_ids else 'DIFFERENT'}; "
        f"perplexity {ours:.3f} against {theirs:.3f} ({ours / theirs - 1:+.2%})"
    )
    return has_same_ids and abs(ours / theirs - 1) <= MOST_DIFFERENCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE.gguf")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    results = [agrees(path, arguments.windows) for path in arguments.files]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
