"""Logits with no softmax are an error, and never text."""

import pytest
import torch

from tests.runner.support import edit_weights
from tests.support.tiny_models import BEGIN


def test_overflow_suggests_a_wider_dtype(folder, generate, assert_refused, device):
    name = "model.layers.0.mlp.down_proj.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: tensors[name] * 5e4}))
    flags = ["--device", str(device), "--dtype"]
    assert_refused(folder, "not finite", "--dtype bfloat16", flags=[*flags, "float16"])
    assert generate(folder, *flags, "bfloat16")[0] == 0


@pytest.mark.parametrize("sampling", ["--temperature=0", "--top-k=5", "--repetition-penalty=2"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_one_nan_among_the_logits(folder, assert_refused, dtype, sampling, device):
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][100].fill_(torch.nan))
    flags = ["--raw", "--device", str(device), "--dtype", dtype, sampling]
    assert_refused(folder, "token 1 are not finite", flags=flags)


def test_logits_that_turn_nan_while_decoding(folder, generate, device):
    def spoil_all_but_the_prompt(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding[torch.arange(len(embedding)) != BEGIN] = torch.nan

    edit_weights(folder, spoil_all_but_the_prompt)
    status, _, err = generate(folder, "--raw", "--prompt", "<s>", "--device", str(device))
    assert status == 1
    assert "token 2 are not finite" in err
