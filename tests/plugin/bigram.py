"""A model whose logits are a table of the last token, exactly, in any dtype and any batch.

Each row is the first one rotated. So the steps from one token to the next are independent draws
from `ROW`, and greedy decoding, whose step is 1, spells the alphabet.
"""

import json

import numpy as np
import torch
import transformers

from tests.plugin.engine import TINY, VOCABULARY
from tests.support import tiny_models

_LIKELY = {1: 3.0, 7: 2.5, 300: 2.25, 2: 2.0, 511: 1.625, 40: 1.25, 0: 1.0, 129: 0.75, 5: 0.5}
# The other tokens are too unlikely to be drawn. The first hundred of them differ.
ROW = -32 - torch.arange(VOCABULARY).clamp(max=112) / 4
ROW[list(_LIKELY)] = torch.tensor(list(_LIKELY.values()))
# The norm of a one-hot state of this size is exactly 32 times it.
_HIDDEN = 1024


def save(folder):
    """Saves the model and a tokenizer of bytes. Returns `transformers`' logits by last token."""
    sizes = {"hidden_size": _HIDDEN, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**TINY | sizes, rms_norm_eps=1e-12)
    model = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        model.model.embed_tokens.weight.fill_diagonal_(1)
        for token in range(VOCABULARY):
            model.lm_head.weight[:, token] = ROW.roll(token) / 32
        table = model(torch.arange(VOCABULARY)[:, None]).logits[:, 0].double()
    tiny_models.save(model, folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return table


def spell(text):
    """The tokens of printable ASCII without spaces."""
    return [ord(letter) - ord("!") for letter in text]


def steps(prompt, tokens):
    return np.diff([prompt[-1], *tokens]) % VOCABULARY
