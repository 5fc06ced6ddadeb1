"""PyTorch for `functional`."""

from collections.abc import Sequence

import torch

import infini.ops.torch  # noqa: F401  (Registers torch.ops.infini.)
from infini import ops
from infini.ops._frameworks import Array, DType, Framework
from infini.ops.torch import wants_gradient


class _Torch(Framework):
    def dtype(self, dtype: DType) -> DType:
        return getattr(torch, dtype) if isinstance(dtype, str) else dtype

    def empty(self, like: Array, shape: Sequence[int], dtype: DType = None) -> Array:
        return like.new_empty(shape, dtype=self.dtype(dtype))

    def run(self, operator: str, *arguments: object) -> None:
        # The dispatcher costs several times the call itself, so it is used only where it must see.
        if torch.compiler.is_compiling() or wants_gradient(arguments):
            getattr(torch.ops.infini, operator)(*arguments)
        else:
            getattr(ops, operator)(*arguments)

    def changed(self, *arrays: Array) -> None:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version([a for a in arrays if a is not None])


TORCH = _Torch()
