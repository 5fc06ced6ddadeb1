"""JAX for `functional`. Its arrays are immutable, so an output is written before anyone sees it."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

import jax

from infini import ops
from infini.ops._frameworks import Array, DType, Framework

_DEFAULT_STREAM = 1


class _Unpublished:
    """A new GPU array, shown to the operators as writable memory."""

    def __init__(self, array: Array) -> None:
        self.array = array.block_until_ready()
        self.shape, self.dtype = array.shape, array.dtype
        self.device = SimpleNamespace(type="cuda", index=array.device.local_hardware_id)

    def data_ptr(self) -> int:
        return int(self.array.unsafe_buffer_pointer())

    def stride(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]


class Jax(Framework):
    def __init__(self, operator: str, array: Array) -> None:
        if isinstance(array, jax.core.Tracer) or len(array.devices()) != 1:
            raise ops.ArgumentTypeError(
                f"{operator}: a JAX array must be on one device and outside jax.jit, got {array!r}"
            )
        (self._device,) = array.devices()
        self._on_gpu = self._device.platform != "cpu"

    def empty(self, like: Array, shape: Sequence[int], dtype: DType = None) -> Array:
        if not self._on_gpu:
            return super().empty(like, shape, dtype)
        dtype = like.dtype if dtype is None else self.dtype(dtype)
        with jax.enable_x64():
            return _Unpublished(jax.numpy.zeros(shape, dtype, device=self._device))

    def empty_column_major(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        return self.empty(like, shape, dtype)  # A JAX array has no strides.

    def device_of(self, array: Array) -> object:
        return "cuda" if self._on_gpu else "cpu"

    def run(self, operator: str, *arguments: object) -> None:
        if not self._on_gpu:
            return super().run(operator, *arguments)
        # JAX does not show its streams, so the work must be done before it uses or frees an array.
        getattr(ops, operator)(*arguments, stream=_DEFAULT_STREAM)
        ops.check_errors(f"cuda:{self._device.local_hardware_id}", _DEFAULT_STREAM)
        return None

    def finish(self, out: Array) -> Array:
        if not self._on_gpu:
            return jax.device_put(out, self._device)
        return out.array.astype(jax.dtypes.canonicalize_dtype(out.dtype))
