"""Calls of the recurrent operators, by the names in their schemas."""

import torch

from infini import ops
from infini.ops._records import Values, poisoned, records
from infini.ops._records.record import values_of
from infini.ops._records.recurrent.batch import offsets_of

WRITTEN = "conv_state", "state", "out"


def batch_of(lengths):
    """Sequences whose states are in reverse order. Every third starts from zeros."""
    count = len(lengths)
    return {
        "cu_seqlens": offsets_of(lengths),
        "state_indices": torch.arange(count, 0, -1),
        "has_initial_state": torch.arange(count) % 3 != 1,
    }


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def conv_call(lengths, channels, dtype, width=4, columns=None, spare_rows=0):
    tokens = sum(lengths) + spare_rows
    states = torch.randn(len(lengths) + 1, channels, columns or width - 1)
    return batch_of(lengths) | {
        "x": torch.randn(tokens, channels).to(dtype),
        "weight": torch.randn(channels, width).to(dtype),
        "bias": torch.randn(channels).to(dtype),
        "conv_state": states.to(dtype),
        "out": poisoned((tokens, channels), dtype),
    }


def delta_call(lengths, heads, dims, dtype, state_dtype=torch.float32, spare_rows=0):
    """`heads` and `dims` are those of the keys and of the values. States fade slowly."""
    tokens = sum(lengths) + spare_rows
    return batch_of(lengths) | {
        "q": torch.randn(tokens, heads[0], dims[0]).to(dtype),
        "k": torch.randn(tokens, heads[0], dims[0]).to(dtype),
        "v": torch.randn(tokens, heads[1], dims[1]).to(dtype),
        "g": -0.03 * torch.rand(tokens, heads[1]),
        "beta": torch.rand(tokens, heads[1]).to(dtype),
        "max_seqlen": max(lengths, default=0),
        "state": (torch.randn(len(lengths) + 1, heads[1], dims[1], dims[0]) / 8).to(state_dtype),
        "out": poisoned((tokens, heads[1], dims[1]), dtype),
    }


def place(target, call, layout="contiguous", swaps_state=False):
    """With `swaps_state`, the state's last two dimensions lie the other way round in memory."""

    def placed(name, value):
        if not isinstance(value, torch.Tensor):
            return value
        if swaps_state and name in ("conv_state", "state"):
            return target.inout(value.mT, layout).mT
        return (target.inout if name in WRITTEN else target.input)(value, layout)

    return {name: placed(name, value) for name, value in call.items()}


def run_and_verify(target, name, call, placed=None):
    """Gives the names of the kernels that ran."""
    placed = placed or place(target, call)
    kernels = target.run(getattr(ops, name), **placed)
    results = Values(**{key: placed[key].cpu() for key in WRITTEN if key in placed})
    records()[name].verify(values_of(name, call), results)
    return kernels
