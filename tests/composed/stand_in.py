"""Prints, as JSON, what `check` finds on the stand-in platform, and a few calls more.

A process of its own, since the platform stays registered once it is loaded.
"""

import ctypes
import json
import types
from pathlib import Path

import torch

from infini import ops
from infini.ops import _check


class StandIn(_check.TorchDevice):
    """CPU tensors passed off as those of a vendor's torch."""

    def place(self, tensor):
        held = _check.TorchDevice("cpu").place(tensor)
        members = {name: getattr(held, name) for name in ("data_ptr", "shape", "stride", "dtype")}
        return types.SimpleNamespace(
            held=held, device=types.SimpleNamespace(type="mlu", index=0), **members
        )

    def fetch(self, placed):
        return placed.held


def error_of(call, *arguments):
    try:
        call(*arguments)
    except ops.Error as error:
        return f"{type(error).__name__}: {error}"
    return ""


def further_calls(device):
    values = torch.arange(6.0).view(2, 3)
    on_device, back = device.place(torch.zeros(3, 2).half()), torch.zeros(2, 3)
    ops.copy(values.T, False, on_device)
    ops.copy(on_device, False, back.T)
    ids, rows = device.place(torch.tensor([1, 3])), device.place(torch.zeros(2, 2).half())
    empty = [device.place(torch.ones(shape)) for shape in ((2, 0), (3, 0), (3,), (2, 3))]
    ops.linear(*empty)
    logits, tokens = device.place(torch.eye(9)[[7] * 8]), device.place(torch.zeros(8).int())
    min_p, seed, offset = (device.place(torch.tensor([x])) for x in (0.5, 1, 0))
    ops.top_k_top_p_sample_infinilm(logits, None, None, min_p, None, seed, offset, tokens)
    ops.Add.clear_cache()
    return {
        "round trip": back.tolist(),
        "empty sum": device.fetch(empty[-1]).tolist(),
        "min-p": device.fetch(tokens).tolist(),
        "bad id": error_of(ops.embedding, on_device, ids, rows),
        "integers": error_of(ops.mul, ids, ids, ids),
    }


if __name__ == "__main__":
    ctypes.CDLL(str(Path(ops.__file__).parent / "lib/libinfiniops_composed_test.so"))
    device = StandIn("mlu")
    report = {"outcomes": list(_check.compare_operators(device))}
    print(json.dumps(report | further_calls(device)))
