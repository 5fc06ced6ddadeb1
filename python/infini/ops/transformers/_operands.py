"""Which tensors our operators treat as PyTorch's own would."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from infini.ops import _core, _devices
from infini.ops._limits import FP8_BLOCK

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
# Plain tensors, and a tracer's stand-ins for them. Any other subclass has its own arithmetic.
# `torch.compile` takes `nn.Buffer` for the type of a buffer.
TYPES = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor, nn.Buffer)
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


def is_block_fp8(module: Any, weight: Tensor, scales: Tensor) -> bool:
    """Whether `module` holds a plain fp8 `weight`, with an fp32 scale for each 128 by 128."""
    return (
        type(weight) in TYPES
        and type(scales) in TYPES
        and (weight.dtype, scales.dtype) == (FP8, torch.float32)
        and tuple(module.block_size or ()) == (FP8_BLOCK, FP8_BLOCK)
        and list(scales.shape[-2:]) == [-(-size // FP8_BLOCK) for size in weight.shape[-2:]]
    )
