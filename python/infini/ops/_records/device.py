"""Runs a record's call on a device, from tensors on the CPU and back to them."""

from collections.abc import Callable
from typing import Any

import torch

from infini import ops
from infini.ops._records.record import Arguments, Call, Values


def map_tensors(change: Callable[[torch.Tensor], Any], arguments: Arguments) -> Arguments:
    def visit(value: object) -> object:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return change(value) if isinstance(value, torch.Tensor) else value

    return {name: visit(value) for name, value in arguments.items()}


class TorchDevice:
    """A device whose memory and streams PyTorch provides."""

    def __init__(self, name: str) -> None:
        self.name = name

    def place(self, tensor: torch.Tensor) -> Any:
        """A copy with the same strides."""
        placed = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.name
        )
        return placed.copy_(tensor)

    def fetch(self, placed: Any) -> torch.Tensor:
        result: torch.Tensor = placed.cpu()
        return result

    def execute(self, call: Call, slot: int = 0) -> Values:
        """Every argument after the call, so that a stray write to an input shows too."""
        copies = []

        def place(tensor: torch.Tensor) -> Any:
            copies.append(self.place(tensor))
            return copies[-1]

        placed = map_tensors(place, call.positional())
        getattr(ops, call.name)(*placed.values(), implementation_index=slot)
        ops.check_errors(self.name)
        fetched = map(self.fetch, copies)
        return self.results(call, map_tensors(lambda _: next(fetched), call.positional()))

    def results(self, call: Call, changed: Arguments) -> Values:
        """What `Record.verify` takes as `r`, for a call that ran here."""
        return Values(**vars(call.values) | changed, device=self)

    def run(self, name: str, /, **arguments: Any) -> Values:
        return self.execute(Call(name, arguments))
