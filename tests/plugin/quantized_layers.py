"""Loads models as vLLM does, but with no engine, and calls each linear layer by itself.

So one process can try many formats. `run` is for `engine.submit`.
"""

import os
import tempfile
import traceback
from typing import NamedTuple
from unittest import mock

import torch

from tests.plugin import engine

# vLLM's layers, and those of `transformers` that each one merges.
PARTS = {
    "model.layers.1.self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "model.layers.1.self_attn.o_proj": ("o_proj",),
    "model.layers.1.mlp.gate_up_proj": ("gate_proj", "up_proj"),
    "model.layers.1.mlp.down_proj": ("down_proj",),
    "lm_head": ("lm_head",),
}


class Layer(NamedTuple):
    outputs: object  # For `inputs`.
    weight: object  # As latent attention would read it.
    size_bytes: int


class Model(NamedTuple):
    layers: dict
    report: str


def inputs(k):
    return torch.randn(2, 9, k, generator=torch.Generator().manual_seed(k)).bfloat16().float()


def expected(model, name):
    """The `Layer` that `name` should be, by a `transformers` model. Its size is that of bf16."""
    parent = model.get_submodule(name.rpartition(".")[0])
    parts = [getattr(parent, part) for part in PARTS[name]]
    with torch.no_grad():
        outputs = torch.cat([part(inputs(part.in_features)) for part in parts], -1)
        weight = torch.cat([part.weight for part in parts])
    return Layer(outputs.numpy(), weight.numpy(), 2 * weight.numel())


def _probe(layer, dtype, is_ours):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    is_head = not hasattr(layer, "input_size")
    x = inputs(layer.embedding_dim if is_head else layer.input_size)
    x = x.to("cuda" if engine.ON_GPU else "cpu", dtype)
    x = x if is_ours else x.flatten(0, 1)  # Some of vLLM's kernels take only matrices.
    outputs = layer.quant_method.apply(layer, x, layer.bias).reshape(2, 9, -1)
    weight = None
    if is_ours and not is_head:
        weight = quant_utils.get_and_maybe_dequant_weights(layer, dtype).float().cpu().numpy()
    size = sum(each.untyped_storage().nbytes() for each in layer.parameters())
    return Layer(outputs.float().cpu().numpy(), weight, size)


def _load(folder, options):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    from infini.ops.vllm import _parts, _report

    options = engine.OPTIONS | {"dtype": "bfloat16", "enforce_eager": True} | options
    config = EngineArgs(str(folder), **options).create_engine_config()
    if is_ours := os.environ["INFINI_OPS_VLLM"] == "1":
        _parts.register_all()  # On a GPU a worker would, and there is none here.
    with set_current_vllm_config(config), mock.patch.object(_report, "_ours", set()):
        if not distributed.model_parallel_is_initialized():
            store = f"file://{tempfile.mkdtemp(dir=folder)}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.initialize_model_parallel()
        with torch.no_grad():
            model, dtype = get_model(vllm_config=config), config.model_config.dtype
            layers = {name: _probe(model.get_submodule(name), dtype, is_ours) for name in PARTS}
        return Model(layers, _report.line())


def run(jobs, environment):
    """For each folder and its options, a `Model` or the text of an error."""
    engine.prepare_vllm()
    os.environ |= environment
    # New tensors then hold NaN or the largest integer, as dummy weights may.
    torch.use_deterministic_algorithms(True, warn_only=True)
    results = {}
    for name, (folder, options) in jobs.items():
        try:
            results[name] = _load(folder, options)
        except Exception:
            results[name] = traceback.format_exc()
            torch.set_default_dtype(torch.float32)  # vLLM has left the model's.
    return results
