"""Which tensors our operators treat as PyTorch's own would."""

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from infini.ops import _core, _devices

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Plain tensors, and a tracer's stand-ins for them. Any other subclass has its own arithmetic.
TYPES = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)
_DEVICE_TYPES = tuple(_devices.torch_name(platform) for platform in _core.built_platforms())


def _is_in_a_users_mode() -> bool:
    """A `TorchFunctionMode` patches PyTorch's functions. Its own only trace, or pick a device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


def are_supported(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain tensors of one of our dtypes, which no autocast or mode changes."""
    if type(first) not in TYPES:
        return False
    dtype = first.dtype
    # `device.type` builds two objects, and this runs before most operators.
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else first.device.type
    for other in others:
        if other is not None and (type(other) not in TYPES or other.dtype != dtype):
            return False
    return (
        dtype in DTYPES
        and device in _DEVICE_TYPES
        and not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype)
        and not (torch._C._is_torch_function_mode_enabled() and _is_in_a_users_mode())
    )
