"""Translates the arguments that the extension module does not read by itself.

It reads Python's numbers, strings and lists, NumPy's arrays, and tensors with DLPack's C exchange
API (PyTorch 2.10 and later). Everything here is slower, by microseconds.
"""

import numbers
import reprlib
import sys
from typing import Any, NamedTuple

from infini.ops.errors import ArgumentTypeError

# CUDA's name for the default stream. 0 would mean "the framework's current stream" to us.
_LEGACY_DEFAULT_STREAM = 1

# The `aclFormat`s that strides describe: NCHW, NHWC, ND, NCDHW, NC and NCL. The others are tiled.
_STRIDED_NPU_FORMATS = (0, 1, 2, 30, 35, 47)


class Strided(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: str
    platform: str
    device_index: int


class Export(NamedTuple):
    source: object  # A DLPack capsule, a NumPy array or a `Strided`.
    read_only: bool = False
    stream: int = 0  # The owner's current stream.


def describe(value: object) -> str:
    return f"the {type(value).__name__} {reprlib.repr(value)}"


def stream_handle(stream: Any) -> int:
    """The native handle of `None`, an integer or a stream object; 0 for "the current one"."""
    if stream is None:
        return 0
    if isinstance(stream, numbers.Integral) and not isinstance(stream, bool):
        return int(stream)
    for name in ("cuda_stream", "musa_stream", "mlu_stream", "npu_stream", "native_handle", "ptr"):
        if hasattr(stream, name):
            is_cuda_like = name not in ("mlu_stream", "npu_stream")
            return int(getattr(stream, name)) or (_LEGACY_DEFAULT_STREAM if is_cuda_like else 0)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1]) or _LEGACY_DEFAULT_STREAM
    raise ArgumentTypeError(f"stream must be None, an integer or a stream, got {describe(stream)}")


def as_number_or_dtype(value: Any) -> bool | int | float | complex | str | None:
    """A built-in number, or the name of a framework's dtype; None for anything else."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if numpy is not None:
        if isinstance(value, numpy.generic):
            item = value.item()
            return item if isinstance(item, int | float | complex) else None
        if isinstance(value, numpy.dtype) or (
            isinstance(value, type) and hasattr(value, "dtype")  # `numpy.float32`, `jnp.float32`
        ):
            return str(numpy.dtype(value).name)
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def is_tensor(value: Any) -> bool:
    if isinstance(value, type):
        return False
    if any(hasattr(value, name) for name in ("data_ptr", "__dlpack__", "__cuda_array_interface__")):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def export(tensor: Any) -> Export:
    if hasattr(tensor, "data_ptr") and hasattr(tensor, "stride"):
        return _export_torch_like(tensor)
    if hasattr(tensor, "mask"):
        raise ValueError("its mask would be lost; pass its `filled()` or its `data`")
    if hasattr(tensor, "__dlpack__"):
        return _export_dlpack(tensor)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _export_cuda_array(tensor)
    import numpy

    return Export(numpy.asarray(memoryview(tensor)))


def _address_of(tensor: Any) -> int:
    """0 for a tensor without memory, whose `data_ptr()` is its offset from a null pointer."""
    address = int(tensor.data_ptr())
    if not hasattr(tensor, "storage_offset"):
        return address
    return 0 if address == tensor.storage_offset() * tensor.element_size() else address


def _export_torch_like(tensor: Any) -> Export:
    for flag, meaning in (("neg", "negated"), ("conj", "conjugated")):
        if getattr(tensor, f"is_{flag}", bool)():
            raise ValueError(f"it is lazily {meaning}; pass its `resolve_{flag}()`")
    device = tensor.device
    if device.type == "npu":
        layout = int(sys.modules["torch_npu"].get_npu_format(tensor))
        if layout not in _STRIDED_NPU_FORMATS:
            raise ValueError(f"its NPU format {layout} is not strided; `npu_format_cast` it to 2")
    source = Strided(
        _address_of(tensor),
        tuple(tensor.shape),
        tuple(tensor.stride()),
        str(tensor.dtype).rpartition(".")[2],
        device.type,
        device.index or 0,
    )
    module = getattr(sys.modules.get("torch"), device.type, None)
    if device.type == "cpu" or module is None:
        return Export(source)
    return Export(source, stream=stream_handle(module.current_stream(source.device_index)))


def _export_dlpack(tensor: Any) -> Export:
    options, stream = {}, 0
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(tensor, cupy.ndarray):
        # We run on CuPy's own stream, so it need not order its work before another one (-1).
        options = {"stream": -1}
        stream = stream_handle(cupy.cuda.get_current_stream(tensor.device.id))
    # JAX computes on streams that it does not show, and its arrays must never change.
    is_jax = hasattr(tensor, "block_until_ready")
    if is_jax:
        tensor.block_until_ready()
    try:
        capsule = tensor.__dlpack__(max_version=(1, 3), **options)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = tensor.__dlpack__(**options)
    return Export(capsule, is_jax, stream)


def _export_cuda_array(tensor: Any) -> Export:
    import numpy

    interface = tensor.__cuda_array_interface__
    dtype, shape = numpy.dtype(interface["typestr"]), tuple(interface["shape"])
    if interface.get("mask") is not None or not dtype.isnative:
        raise ValueError("it has a mask or a foreign byte order")
    strides = interface.get("strides") or [
        dtype.itemsize * int(numpy.prod(shape[dim + 1 :])) for dim in range(len(shape))
    ]
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError(f"its strides must be whole elements, got {tuple(strides)} bytes")
    # The interface does not name the device, so only one GPU leaves no doubt.
    from infini.ops import _core

    if _core.device_count("cuda") > 1:
        raise ValueError("it does not say which GPU holds it; pass an object with `__dlpack__`")
    address, read_only = interface["data"]
    strides = tuple(stride // dtype.itemsize for stride in strides)
    source = Strided(address, shape, strides, dtype.name, "cuda", 0)
    return Export(source, bool(read_only), interface.get("stream") or 0)
