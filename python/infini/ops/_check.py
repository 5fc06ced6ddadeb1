"""Runs the operators on a device, in every slot, and compares them with the CPU's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from infini import ops
from infini.ops import _check_cases, _declarations

# Of the largest expected magnitude: a few roundings, in any order of summation.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Outcome(NamedTuple):
    operator: str
    dtype: str
    slot: int | None
    status: str  # "ok", "declined", "absent" or "FAILED".
    detail: str = ""


class TorchDevice:
    """A device whose memory and streams PyTorch provides."""

    def __init__(self, name: str) -> None:
        self.name = name

    def place(self, tensor: torch.Tensor) -> Any:
        """A copy with the same strides."""
        shape, strides = tensor.shape, tensor.stride()
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=self.name).copy_(
            tensor
        )

    def fetch(self, placed: Any) -> torch.Tensor:
        result: torch.Tensor = placed.cpu()
        return result


def _run(
    name: str, arguments: _check_cases.Arguments, device: TorchDevice, slot: int
) -> list[torch.Tensor]:
    """Every tensor argument after the call, so that a stray write to an input shows too."""
    tensors = []

    def place(value: object) -> object:
        if isinstance(value, list):
            return [place(item) for item in value]
        if isinstance(value, torch.Tensor):
            tensors.append(device.place(value))
            return tensors[-1]
        return value

    getattr(ops, name)(*map(place, arguments), implementation_index=slot)
    ops.check_errors(device.name)
    return [device.fetch(tensor) for tensor in tensors]


def _difference(
    actual: list[torch.Tensor], expected: list[torch.Tensor], dtype: torch.dtype
) -> str:
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        error = (got.double() - wanted.double()).abs().max().item()
        allowed = 0.0
        if wanted.is_floating_point():
            tolerance = max(TOLERANCES[dtype], TOLERANCES[wanted.dtype])
            allowed = tolerance * wanted.double().abs().max().item()
        if not error <= allowed:
            return f"tensor {number} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return ""


def _attempt(find_fault: Callable[..., str], *arguments: object) -> tuple[str, str]:
    try:
        fault = find_fault(*arguments)
    except ops.UnsupportedError as error:
        return "declined", str(error).splitlines()[0]
    except RuntimeError as error:  # Ours, and those of torch.
        fault = str(error).splitlines()[0]
    return "FAILED" if fault else "ok", fault


def _slots(name: str, device: TorchDevice) -> list[int]:
    operator: Any = getattr(ops, _declarations.class_name(name))
    return list(operator.active_implementation_indices(device.name))


def compare_operators(device: TorchDevice) -> Iterator[Outcome]:
    def find_fault(
        name: str, arguments: _check_cases.Arguments, dtype: torch.dtype, slot: int
    ) -> str:
        expected = _run(name, arguments, TorchDevice("cpu"), 0)
        return _difference(_run(name, arguments, device, slot), expected, dtype)

    for dtype in TOLERANCES:
        dtype_name = str(dtype).removeprefix("torch.")
        for name, arguments in _check_cases.calls(dtype).items():
            slots = _slots(name, device)
            if not slots:
                yield Outcome(name, dtype_name, None, "absent")
            for slot in slots:
                yield Outcome(
                    name, dtype_name, slot, *_attempt(find_fault, name, arguments, dtype, slot)
                )


def check_streams(device: TorchDevice) -> Iterator[Outcome]:
    """An `add` that is given a busy stream must wait for the work before it there."""
    module = getattr(torch, torch.device(device.name).type)

    def find_fault(slot: int) -> str:
        ballast = torch.ones(4096, 4096, device=device.name)
        x, out = torch.zeros(2, 64, device=device.name)
        stream = module.Stream(device.name)
        for value in (1, 2):  # The first round loads the kernels, which may itself wait.
            module.synchronize(device.name)
            with module.stream(stream):
                for _ in range(20):
                    ballast @ ballast
                x.fill_(value)
            ops.add(x, x, out, stream=stream, implementation_index=slot)
        module.synchronize(device.name)
        return "" if bool((out == 4).all()) else "it ran before earlier work on its stream"

    for slot in _slots("add", device):
        yield Outcome("stream order", "float32", slot, *_attempt(find_fault, slot))
