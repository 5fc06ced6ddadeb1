"""The small engine behind `infiniops generate` and `chat`: a worked example, not a public API.

Each part imports only from those above it:

- `devices`: memory, CUDA graphs and ranks.
- `checkpoint`: where settings, text and tensors come from.
- `quantization`: which matrices are quantized, how they are stored, and packing them.
- `blocks`: the parts of a model, each with its weights, sharding, state and forward pass.
- `models`: one file for each family, which puts blocks together.
- `sampler`: from logits to tokens.
- `engine`: pages, prefill and decode.
- `prefix_cache`: a cache that is kept from one prompt to the next.
- `answer`: from tokens to text, up to a stop string.
- `piped_prompt`: prompts on standard input or in a file.
"""

import importlib
import sys

# Other names of the modules through which a program loads a model and sets up an `Engine`.
for _alias, _module in {
    "arrays": "devices",
    "config": "checkpoint.generation",
    "random_weights": "checkpoint.random_weights",
    "ranks": "devices",
    "weights": "models",
}.items():
    globals()[_alias] = importlib.import_module(f"{__name__}.{_module}")
    sys.modules[f"{__name__}.{_alias}"] = globals()[_alias]
