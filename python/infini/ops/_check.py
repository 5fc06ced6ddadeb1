"""Runs each operator's sample call on a device, in every slot, and judges the results."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from infini import ops
from infini.ops import _declarations
from infini.ops._records import FLOATS, Call, Make, Record, Values, assert_same_bits, records
from infini.ops._records import TorchDevice as TorchDevice

# Of the largest expected magnitude: a few roundings, in any order of summation.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Outcome(NamedTuple):
    operator: str
    dtype: str
    slot: int | None
    status: str  # "ok", "declined", "absent" or "FAILED".
    detail: str = ""


def _complaint(verify: Callable[..., None], *arguments: object) -> str:
    try:
        verify(*arguments)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def _stray_write(call: Call, results: Values) -> str:
    for name in call.arguments.keys() - call.written():
        before, after = call.arguments[name], getattr(results, name)
        pairs = zip(before, after, strict=True) if isinstance(before, list) else [(before, after)]
        for one, other in pairs:
            if isinstance(one, torch.Tensor) and _complaint(assert_same_bits, other, one):
                return f"its input {name} has changed"
    return ""


def _difference(name: str, got: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype) -> str:
    error = (got.double() - wanted.double()).abs().max().item()
    allowed = 0.0
    if wanted.is_floating_point():
        own = TOLERANCES.get(wanted.dtype, torch.finfo(wanted.dtype).eps)
        allowed = max(own, TOLERANCES.get(dtype, 0)) * wanted.double().abs().max().item()
    if error <= allowed:
        return ""
    return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _find_fault(record: Record, dtype: str, device: TorchDevice, slot: int) -> str:
    """A result must meet the reference, or else be near that of the CPU's own kernel.

    The reference allows one rounding to the dtype, and other libraries' kernels take several.
    """
    call = Call(record.name, record.sample(Make(dtype, device)))
    # The slots that call PyTorch follow its settings, by which fp32 convolutions use TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = device.execute(call, slot)
    if stray := _stray_write(call, results):
        return stray
    complaint = _complaint(record.verify, call.values, results)
    if not complaint or (device.name, slot) == ("cpu", 0):
        return complaint
    cpu = TorchDevice("cpu")
    expected = cpu.run(record.name, **record.sample(Make(dtype, cpu)))
    differences = (
        _difference(name, getattr(results, name), getattr(expected, name), getattr(torch, dtype))
        for name in call.written()
    )
    return next(filter(None, differences), "")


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
    """Each operator in those of fp32, fp16 and bf16 that it takes, or else in its first dtype."""
    for name, record in records().items():
        if _declarations.is_alias(name):
            continue
        slots = _slots(name, device)
        for dtype in [each for each in FLOATS if each in record.dtypes] or record.dtypes[:1]:
            if not slots:
                yield Outcome(name, dtype, None, "absent")
            for slot in slots:
                yield Outcome(
                    name, dtype, slot, *_attempt(_find_fault, record, dtype, device, slot)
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
