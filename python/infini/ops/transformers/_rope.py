"""Takes a rotary module's cosines and sines to the layers in the layout of our operator too.

The module returns what it always does. The table rides along, made once for all layers, and a layer
that gets any other angles, or changed ones, rotates with the model's own function.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import SequenceKey, register_pytree_node

from infini.ops._frameworks.torch import TORCH
from infini.ops.transformers import _operands, _stock

Scratch = dict[tuple[object, ...], tuple[Tensor, ...]]


class Table(NamedTuple):
    cos_sin: Tensor
    """A row for each token: half of its cosines, then half of its sines."""
    rows: Tensor
    """`[batch, tokens]` indices into `cos_sin`."""
    scratch: Scratch | None
    """Temporaries that the layers of one decode step share, by maker and sizes. A prompt's are
    large, and would live for as long as a user keeps its angles."""


class _Angles(tuple[Tensor, Tensor]):
    """`(cos, sin)`. Code that rebuilds the tuple, to move or change its tensors, drops the rest."""

    table: Table | None = None
    stamp: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


# A hook's `tree_map` would otherwise take a subclass of `tuple` for a leaf.
register_pytree_node(
    _Angles,
    lambda angles: (list(angles), None),
    lambda tensors, _: _Angles(tensors),
    flatten_with_keys_fn=lambda angles: ([(SequenceKey(i), x) for i, x in enumerate(angles)], None),
)


def _stamp(angles: _Angles) -> tuple[int, ...]:
    """Differs once the angles are changed in place, and on another thread or stream. There layers
    may race for the scratch, or be captured in a graph whose user refills the angles."""
    cos, sin = angles
    stream = torch._C._cuda_getCurrentRawStream(cos.get_device()) if cos.is_cuda else 0
    return cos._version, sin._version, threading.get_ident(), stream


def _stamped_angles(module: Any, x: Tensor, position_ids: Tensor) -> _Angles:
    if torch.compiler.is_compiling():
        return _Angles(type(module).forward(module, x, position_ids))
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # Its tensors have no version.
            return _stamped_angles(module, x, position_ids)
    angles = _Angles(type(module).forward(module, x, position_ids))
    angles.stamp = _stamp(angles)
    return angles


def rotary_forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor] | None:
    """The model's own cosines and sines, whatever its rope type, with their table."""
    if not (_operands.are_supported(x) and _stock.is_plain(self, "rotary", x.dtype)):
        return None
    cos, sin = angles = _stamped_angles(self, x, position_ids)
    batch, length, head_dim = cos.shape
    cos_sin = torch.cat([cos[..., : head_dim // 2], sin[..., : head_dim // 2]], dim=-1)
    rows = torch.arange(batch * length, device=x.device).view(batch, length)
    scratch: Scratch | None = None
    if torch.compiler.is_compiling():
        # Inductor would count again in every layer, in a kernel that our launches cannot overlap.
        counted, rows = rows, torch.empty_like(rows)
        TORCH.run("copy", counted, False, rows)
    elif length == 1:
        scratch = {}
    if batch == 1 and x.dim():
        rows = rows.expand(x.shape[0], length)
    angles.table = Table(cos_sin.view(-1, head_dim), rows, scratch)
    return angles


def table_for(module: Any, angles: Any, input: Tensor) -> Table | None:
    """The table of the `angles` that `module` got, if it holds for `input`."""
    if type(angles) is not _Angles or (table := angles.table) is None:
        return None
    if torch.compiler.is_compiling():
        # A compiled step cannot read versions, so it assumes the worst of hooks that get keywords.
        if module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs:
            angles.table = None
            return None
    elif angles.stamp != _stamp(angles):
        return None
    fits = table.cos_sin.dtype == input.dtype and table.rows.shape == input.shape[:-1]
    return table if fits else None
