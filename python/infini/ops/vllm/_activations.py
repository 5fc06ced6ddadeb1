"""The gates of MLPs."""

from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from infini.ops import functional
from infini.ops.vllm import _patches, _report


class _Gate:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _report.ours("activations")


class _SiluGate(_Gate):
    def forward(self, x: torch.Tensor) -> Any:
        return functional.silu_and_mul(x)


class _GeluGate(_Gate):
    approximate: str

    def forward(self, x: torch.Tensor) -> Any:
        return functional.gelu_and_mul(x, self.approximate)


def register() -> None:
    _patches.extend([SiluAndMul], _SiluGate)
    _patches.extend([GeluAndMul], _GeluGate)
