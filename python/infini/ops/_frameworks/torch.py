"""PyTorch for `functional`."""

import math
from collections.abc import Sequence

import torch

import infini.ops.torch  # noqa: F401  (Registers torch.ops.infini.)
from infini import ops
from infini.ops._frameworks import Array, DType, Framework, unknown_dtype
from infini.ops.torch import in_forward_mode, wants_gradient


def is_watched() -> bool:
    """Whether something records operators, and would take a call that it missed for no work."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or in_forward_mode()
    )


class _Torch(Framework):
    def dtype(self, dtype: DType) -> DType:
        if not isinstance(dtype, str):
            return dtype
        if not isinstance(found := getattr(torch, dtype, None), torch.dtype):
            raise unknown_dtype(dtype)
        return found

    def empty(self, like: Array, shape: Sequence[int], dtype: DType = None) -> Array:
        return like.new_empty(shape, dtype=self.dtype(dtype))

    def empty_column_major(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        # Slicing would compare sizes that a tracer may not know.
        strides = [math.prod(shape[dim + 1 : -1]) for dim in range(len(shape) - 1)]
        column = (math.prod(shape[:-1]) + 3) // 4 * 4
        return like.new_empty_strided(shape, [*strides, column], dtype=self.dtype(dtype))

    def device_of(self, array: Array) -> object:
        return array.device.type

    def run(self, operator: str, *arguments: object) -> None:
        # A direct call costs less and raises only our errors, so PyTorch sees only what it must.
        if is_watched() or wants_gradient(arguments):
            getattr(torch.ops.infini, operator)(*arguments)
        else:
            getattr(ops, operator)(*arguments)

    def untracked(self, array: Array) -> Array:
        return array.detach() if array.requires_grad else array

    def changed(self, *arrays: Array) -> None:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version([a for a in arrays if a is not None])


TORCH = _Torch()
