"""Appends to a `DynamicCache` in place, where its own `update` copies it whole for every token.

The cache stays a stock object. A layer's `keys` and `values` become views of buffers
`[batch, capacity, head, dim]`, of which only the part past the latest views is ever written.
"""

import weakref
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from infini.ops.transformers import _stock

_UPDATES = _stock.pin(DynamicCache, "update"), _stock.pin(DynamicLayer, "update")

# A buffer is copied once in this many tokens, and has room for fewer than this many more.
_GROWTH_TOKENS = 64

# The views that each layer was last given, and their capacity. A layer that holds any others was
# cropped, reordered or copied since, and the memory past them may be in use.
_LATEST: weakref.WeakKeyDictionary[
    DynamicLayer, tuple[weakref.ref[Tensor], weakref.ref[Tensor], int]
] = weakref.WeakKeyDictionary()


def growable_layer(cache: Any, index: int) -> Any:
    """Layer `index` of `cache`, if its `update` would only concatenate; otherwise `None`."""
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    if type(layer) is not DynamicLayer or "update" in vars(cache) or "update" in vars(layer):
        return None
    return layer if _stock.are_unpatched(_UPDATES) else None


def _moved(cached: Tensor, used: int, like: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    buffer = like.new_empty(shape).transpose(1, 2)
    if used:
        batch, _, heads, dim = shape
        if cached.shape != (batch, heads, used, dim):
            raise ValueError(
                f"accelerate: the cache must have shape {[batch, heads, used, dim]} to match the "
                f"input, got {list(cached.shape)}"
            )
        buffer[:, :, :used] = cached
    return buffer


def grow(layer: Any, like: Tensor, heads: int, dim: int) -> tuple[Tensor, Tensor]:
    """Lengthens `layer` by the tokens of `like`, which is `[batch, tokens, ...]`. Gives the new
    keys and values for the caller to write, as `[batch, tokens, heads * dim]`."""
    batch, tokens, _ = like.shape
    if not layer.is_initialized:
        layer.lazy_initialization(like, like)
    keys: Tensor = layer.keys
    values: Tensor = layer.values
    latest = _LATEST.get(layer)
    if latest and latest[0]() is keys and latest[1]() is values:
        cached_batch, _, used, _ = keys.shape
        capacity = latest[2] if cached_batch == batch and keys.dtype == like.dtype else 0
    else:
        used, capacity = layer.get_seq_length(), 0
    if used + tokens > capacity:
        capacity = -(-(used + tokens) // _GROWTH_TOKENS) * _GROWTH_TOKENS
        keys, values = (
            _moved(x, used, like, (batch, capacity, heads, dim)) for x in (keys, values)
        )

    width = heads * dim
    whole = (batch, heads, used + tokens, dim), (capacity * width, dim, width, 1)
    layer.keys, layer.values = keys.as_strided(*whole), values.as_strided(*whole)
    _LATEST[layer] = weakref.ref(layer.keys), weakref.ref(layer.values), capacity
    new = (batch, tokens, width), (capacity * width, width, 1), used * width
    return keys.as_strided(*new), values.as_strided(*new)
