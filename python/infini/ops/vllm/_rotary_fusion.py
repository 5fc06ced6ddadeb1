"""The rule of `_fusion.py` that makes one kernel of what lies between a product and attention."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from infini.ops.vllm._graph import (
    Norm,
    before_reshapes,
    insert,
    is_disposable,
    is_reshape,
    norm_that_wrote,
    only_user,
)


def _before_norm(normed: Any, head_size: int) -> Norm | None:
    norm = norm_that_wrote(normed)
    if norm is None or norm.weight is None or norm.residual is not None:
        return None
    if normed.meta["val"].shape[-1] != head_size or norm.weight.meta["val"].ndim != 1:
        return None
    return norm._replace(input=before_reshapes(norm.input))


def _can_rotate_in_place(heads: Norm | None, positions: Node, head_size: int) -> bool:
    if heads is None or not is_disposable(heads.input):
        return False
    shape = heads.input.meta["val"].shape
    has_heads = len(shape) == 2 or (len(shape) == 3 and shape[2] == head_size)
    return has_heads and statically_known_true(shape[0] == positions.meta["val"].shape[-1])


def _heads_to_rotate(rotation: Any) -> tuple[Norm, Norm] | None:
    """The queries and keys to change in place: from before their norms, if that can be.

    One without a weight has no norm left to do.
    """
    positions, query, key, head_size = rotation.args[:4]
    plain = [Norm(before_reshapes(node), weight=None, eps=0.0) for node in (query, key)]
    unnormed = [_before_norm(heads.input, head_size) for heads in plain]
    for q, k in (unnormed, plain):
        if q and k and (q.eps, q.weight_bias) == (k.eps, k.weight_bias):  # noqa: SIM102
            if all(_can_rotate_in_place(heads, positions, head_size) for heads in (q, k)):
                return q, k
    return None


def rotate_into_the_cache(write: Any) -> None:
    """The norms of queries and keys, their rotation, and the cache write."""
    if write.target is not torch.ops.vllm.unified_kv_cache_update.default:
        return
    key, value, layer_name = write.args
    rotated_key: Any = key.args[0] if is_reshape(key) else key
    rotation = rotated_key.args[0] if rotated_key.target is operator.getitem else None
    if rotation is None or rotation.target is not torch.ops.vllm.infini_rotated.default:
        return
    results = {item.args[1]: item for item in rotation.users}
    if len(rotation.users) != 2 or len(results) != 2 or results[1] is not rotated_key:
        return
    query: Any = only_user(results[0]) if is_reshape(only_user(results[0])) else results[0]
    # Their strides change, so nothing but attention, which follows this graph, may read them.
    readers = {*query.users, *key.users} - {write}
    heads = _heads_to_rotate(rotation)
    if key is not rotated_key and only_user(rotated_key) is not key:
        return
    if heads is None or any(reader.op != "output" for reader in readers):
        return

    q, k = heads
    positions, _, _, *angles = rotation.args
    fused = insert(
        write,
        torch.ops.vllm.infini_rotate_and_cache.default,
        *(positions, q.input, k.input, *angles, value, layer_name),
        *(q.weight, k.weight, q.eps, q.weight_bias),
    )
    for old, new in ((query, q.input), (key, k.input)):
        shape = [-1, *old.meta["val"].shape[1:]]
        old.replace_all_uses_with(insert(write, torch.ops.aten.reshape.default, new, shape))
    write.replace_all_uses_with(fused)
    write.graph.erase_node(write)
