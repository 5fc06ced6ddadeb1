"""The activations that our gated operators have."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import activations

NAMES: dict[type[nn.Module], str] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_GELU = torch._C._nn.gelu


def _holds_gelu(module: Any) -> bool:
    return module.act is _GELU


def _holds_gelu_tanh(module: Any) -> bool:
    act = module.act
    return (
        isinstance(act, functools.partial)
        and act.func is _GELU
        and act.keywords == {"approximate": "tanh"}
    )


CHECKS = {activations.GELUActivation: _holds_gelu, activations.GELUTanh: _holds_gelu_tanh}
"""For those that call whatever function an attribute holds."""
