"""Devices as users name them."""

import sys
from typing import Any

from infini.ops import _core, _intake
from infini.ops.errors import ArgumentError

# What PyTorch calls the platforms that it does not call `cuda`.
_TORCH_NAMES = {"cambricon": "mlu", "ascend": "npu", "moore": "musa"}


def parse(device: object) -> tuple[str, int | None]:
    """The platform and the index in `"cuda"`, `"nvidia:1"` or a `torch.device`."""
    platform, colon, index = str(device).partition(":")
    if colon and not (index.isascii() and index.isdigit() and len(index) < 6):
        raise ArgumentError(f"device must be a platform and an optional :index, got {device!r}")
    return platform, int(index) if colon else None


def torch_name(platform: str) -> str:
    """What PyTorch calls a platform, given either its name or ours."""
    if platform == "cpu" or platform in _TORCH_NAMES.values():
        return platform
    return _TORCH_NAMES.get(platform, "cuda")


def _started_torch_device(platform: str) -> Any:
    """PyTorch's module for the platform, such as `torch.cuda`, if the process is using it."""
    name = torch_name(platform)
    module = getattr(sys.modules.get("torch"), name, None) if platform != "cpu" else None
    return module if module is not None and module.is_initialized() else None


def check_errors(device: object, stream: object = None) -> None:
    """Waits for `stream`, then raises and clears the first bad index that a GPU kernel met.

    The index and the stream default to the current ones of PyTorch or CuPy. On the CPU a bad index
    raises during the call, so there is never anything to report.
    """
    platform, index = parse(device)
    handle = _intake.stream_handle(stream)
    torch_device = _started_torch_device(platform)
    if torch_device is not None:
        index = torch_device.current_device() if index is None else index
        if not handle and index < _core.device_count(platform):
            handle = _intake.stream_handle(torch_device.current_stream(index))
    elif platform != "cpu" and "cupy" in sys.modules and _core.device_count(platform):
        cuda = sys.modules["cupy"].cuda
        index = cuda.Device().id if index is None else index
        handle = handle or cuda.get_current_stream(index).ptr
    _core.check_errors(platform, index or 0, handle)
