"""Models without checkpoints, for `load_format="random"`.

vLLM's own dummy weights are nearly all zero, or unwritten, which would save a GPU power.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.engines import loopback
from infini.ops.runner.checkpoint.presets import PRESETS

_DEVIATION = 0.02
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
_FP8 = {"type": "float", "num_bits": 8}
# As compressed-tensors describes them.
_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"weights": _INT4}),
    "fp8": (
        "float-quantized",
        {
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        },
    ),
}


def write_config(preset: str, weights: str, folder: Path) -> None:
    config = dict(PRESETS[preset])
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    if weights in _SCHEMES:
        layout, scheme = _SCHEMES[weights]
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": layout,
            "config_groups": {"products": {"targets": ["Linear"], **scheme}},
            "ignore": ["lm_head"],
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        for name, parameter in model.named_parameters():
            weight = parameter.data
            if name.endswith("weight_packed"):
                weight.random_(-(2**31), 2**31)
            elif name.endswith("weight_scale"):
                weight.fill_(_DEVIATION / 4)
            elif weight.dtype == torch.float8_e4m3fn:
                weight.copy_(4 * torch.randn_like(weight, dtype=torch.bfloat16))
            elif "norm" in name:
                weight.fill_(1)
            elif weight.is_floating_point():
                # With large embeddings, a token's experts depend on it and not only on its context.
                weight.normal_(std=1 if "embed" in name else _DEVIATION)


class Executor(loopback.OneProcess):
    """It runs in the engine's own process, which is where the loader must be known."""

    def _init_executor(self) -> None:
        register_model_loader("random")(RandomLoader)
        super()._init_executor()
