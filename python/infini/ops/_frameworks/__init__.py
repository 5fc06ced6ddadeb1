"""What `functional` needs from an array library: an empty array, and a way to run an operator."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from infini import ops
from infini.ops._tracing import assume_constant_result

Array: TypeAlias = Any  # A torch tensor, or a NumPy, CuPy or JAX array.
DType: TypeAlias = Any  # The library's own object, or a name such as "bfloat16".


def unknown_dtype(name: str) -> ops.ArgumentTypeError:
    return ops.ArgumentTypeError(f"dtype must name a dtype, got {name!r}")


@assume_constant_result
def is_imported(module: str) -> bool:
    """For code that `torch.compile` traces. It would walk all of `sys.modules`, and fail if another
    thread imported something meanwhile."""
    return sys.modules.get(module) is not None


class Framework:
    """NumPy, and the base of the others."""

    def dtype(self, dtype: DType) -> DType:
        """Turns a name into something that the library knows."""
        if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
            import ml_dtypes

            if not hasattr(ml_dtypes, dtype):
                raise unknown_dtype(dtype)
            return getattr(ml_dtypes, dtype)
        return dtype

    def empty(self, like: Array, shape: Sequence[int], dtype: DType = None) -> Array:
        """An output on the device of `like`, and of its dtype unless one is given."""
        import numpy as np

        return np.empty(shape, like.dtype if dtype is None else self.dtype(dtype))

    def empty_column_major(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        """As `empty`, with the last dimension outermost and each column padded to 4 elements."""
        rows = math.prod(shape[:-1])
        return self.empty(like, (shape[-1], (rows + 3) // 4 * 4), dtype).T[:rows].reshape(shape)

    def device_of(self, array: Array) -> object:
        """As `packed_row_size` takes it."""
        return "cpu"

    def run(self, operator: str, *arguments: object) -> None:
        getattr(ops, operator)(*arguments)

    def finish(self, out: Array) -> Array:
        """What the caller gets for an output from `empty`, once it is written."""
        return out

    def untracked(self, array: Array) -> Array:
        """`array` itself, or if the library tracks its gradient, a view that is not tracked."""
        return array

    def changed(self, *arrays: Array) -> None:
        """Tells the library that an operator changed the caller's arrays."""


class _Cupy(Framework):
    def empty(self, like: Array, shape: Sequence[int], dtype: DType = None) -> Array:
        with like.device:
            dtype = like.dtype if dtype is None else self.dtype(dtype)
            return sys.modules["cupy"].empty(shape, dtype)

    def device_of(self, array: Array) -> object:
        return "cuda"


def framework_of(operator: str, array: Array) -> Framework:
    """Finds the library of an operator's argument among those already imported."""
    if is_imported("torch"):
        import torch

        if isinstance(array, torch.Tensor):
            from infini.ops._frameworks.torch import TORCH

            return TORCH
    if "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray):
        return Framework()
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return _Cupy()
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        from infini.ops._frameworks.jax import Jax

        return Jax(operator, array)
    raise ops.ArgumentTypeError(
        f"{operator}: expected a PyTorch, NumPy, CuPy or JAX array, got {type(array).__name__}"
    )
