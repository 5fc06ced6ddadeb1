"""Products with unquantized weights, the head's included."""

from typing import Any

import torch
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from infini.ops import functional
from infini.ops.vllm import _patches, _report


class _Product:
    def process_weights_after_loading(self, layer: Any) -> None:
        """We read weights as they are. On the CPU, vLLM would repack them."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if x.dtype != layer.weight.dtype:  # Only PyTorch knows of autocast.
            return torch.nn.functional.linear(x, layer.weight, bias)
        return functional.linear(x, layer.weight, bias)


class LinearMethod(_Product, UnquantizedLinearMethod):
    pass


class EmbeddingMethod(_Product, UnquantizedEmbeddingMethod):
    pass


_METHODS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: EmbeddingMethod}


def take_over(layer: Any) -> None:
    """Gives `layer` our product, if its weight is unquantized."""
    if method := _METHODS.get(type(layer.quant_method)):
        layer.quant_method = method()
        _report.ours("dense products")


class _Layer:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        take_over(self)


def register() -> None:
    layers = (
        linear.ReplicatedLinear,
        linear.ColumnParallelLinear,
        linear.MergedColumnParallelLinear,
        linear.QKVParallelLinear,
        linear.RowParallelLinear,
        vocab_parallel_embedding.VocabParallelEmbedding,  # A tied head is one.
        vocab_parallel_embedding.ParallelLMHead,
    )
    _patches.extend(layers, _Layer)
