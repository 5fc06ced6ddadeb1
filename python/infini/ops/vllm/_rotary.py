"""Rotary embeddings, and the operator into which `_fusion.py` joins one with its neighbours."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from infini import ops
from infini.ops import functional
from infini.ops.vllm import _attention, _patches, _report


def _rotated(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    mrope_section: Sequence[int],
    mrope_interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """On copies. A change in place to slices of one buffer would compile to even more copies."""
    query, key = (x.clone(memory_format=torch.contiguous_format) for x in (query, key))
    ops.rotary_embedding(
        positions,
        query,
        key,
        head_size,
        cos_sin_cache,
        is_neox,
        mrope_section=mrope_section,
        mrope_interleaved=mrope_interleaved,
    )
    return query, key


def _rotated_fake(positions: Tensor, query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


def _rotate_and_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    mrope_section: Sequence[int],
    mrope_interleaved: bool,
    value: Tensor,
    layer_name: LayerNameType,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    weight_bias: float,
) -> Tensor:
    """Norms and rotates in place, and then does what `unified_kv_cache_update` does."""
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    impl = layer.impl
    rotation = (head_size, cos_sin_cache, is_neox)
    options: dict[str, Any] = {
        "q_weight": q_weight,
        "k_weight": k_weight,
        "eps": eps,
        "weight_bias": weight_bias,
        "mrope_section": mrope_section,
        "mrope_interleaved": mrope_interleaved,
    }
    if slots is not None and isinstance(impl, _attention.Impl) and impl.has_cache:
        cache = impl.cache_arguments(layer, kv_cache, slots)
        ops.rotary_embedding_and_cache(positions, query, key, value, *rotation, *cache, **options)
    else:
        ops.rotary_embedding(positions, query, key, *rotation, **options)
        if slots is not None:
            heads = key.view(key.shape[0], -1, head_size)
            impl.do_kv_cache_update(layer, heads, value, kv_cache, slots)
    return key.new_empty(0)


def _rotate_and_cache_fake(positions: Tensor, query: Tensor, key: Tensor, *_: object) -> Tensor:
    return key.new_empty(0)


direct_register_custom_op("infini_rotated", _rotated, fake_impl=_rotated_fake)
direct_register_custom_op(
    "infini_rotate_and_cache", _rotate_and_cache, ["query", "key"], _rotate_and_cache_fake
)


class _Rotary:
    head_size: int
    is_neox_style: bool
    cos_sin_cache: Tensor

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _report.ours("rotary embedding")

    def _sections(self, positions: Tensor) -> tuple[Sequence[int], bool]:
        return [], False

    def forward(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        sections, is_interleaved = self._sections(positions)
        if not sections and query.shape[: positions.ndim] != positions.shape:
            positions = positions.flatten()
        arguments = (positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style)
        if key is not None and torch.compiler.is_compiling():
            return torch.ops.vllm.infini_rotated(*arguments, sections, is_interleaved)
        functional.rotary_embedding(
            *arguments, mrope_section=sections, mrope_interleaved=is_interleaved
        )
        return query, key


class _MultimodalRotary(_Rotary):
    mrope_section: list[int]
    mrope_interleaved: bool

    def _sections(self, positions: Tensor) -> tuple[Sequence[int], bool]:
        return (self.mrope_section, self.mrope_interleaved) if positions.ndim == 2 else ([], False)


def _with_other_angles(stock: Any) -> Iterator[Any]:
    """`stock`, and its subclasses that only fill the table of cosines and sines in another way."""
    yield stock
    for subclass in stock.__subclasses__():
        if not any(name.startswith("forward") for name in vars(subclass)):
            yield from _with_other_angles(subclass)


def register() -> None:
    _patches.extend(list(_with_other_angles(RotaryEmbedding)), _Rotary)
    _patches.extend([MRotaryEmbedding], _MultimodalRotary)
