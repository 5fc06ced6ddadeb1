"""Tensors that lie in files as they are: checking them, and mapping a piece at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.checkpoint.source import Expectations
from infini.ops.runner.checkpoint.tensor_files import StoredTensor
from infini.ops.runner.devices.arrays import Array, Arrays
from infini.ops.runner.errors import RunnerError

NUMPY_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
_ELEMENTS_PER_READ = 4 << 20


class MappedTensors(ABC):
    _place: str  # The model's file or folder.
    _described_by: str  # What says which tensors there must be.

    @property
    @abstractmethod
    def _tensors(self) -> Mapping[str, StoredTensor]: ...

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        # The file is mapped anew for each piece. Pages of a mapping count as this process's memory
        # for as long as it lasts, so keeping it would double the peak.
        stored = self._tensors[self._stored_name(name)]
        rows, *columns = part
        step = max(1, _ELEMENTS_PER_READ // math.prod(stored.shape[1:]))
        for first in range(0, len(out), step):
            piece = out[first : first + step]
            start = (rows.start or 0) + first
            index = (slice(start, start + len(piece)), *columns)
            arrays.write(piece, self.map(name)[index])

    def map(self, name: str) -> NDArray[Any]:
        return self._map(self._tensors[self._stored_name(name)])

    def _map(self, stored: StoredTensor) -> NDArray[Any]:
        dtype = NUMPY_DTYPES[stored.dtype]
        file = str(stored.file)  # NumPy would resolve a `Path` anew for each of many small tensors.
        mapped = np.memmap(file, dtype, "c", stored.offset_bytes, math.prod(stored.shape))
        return np.asarray(mapped).reshape(stored.shape)

    def _check(self, expected: Expectations, unused: tuple[str, ...]) -> None:
        """Tensors whose names have an `unused` ending may be there too."""
        expected = {self._stored_name(name): each for name, each in expected.items()}
        for name, each in expected.items():
            if each is None:
                continue
            shape, dtypes, other_shapes = each
            stored = self._tensors.get(name)
            if stored is None:
                raise RunnerError(
                    f"{self._place} lacks {name}, which {self._described_by} calls for"
                )
            if stored.dtype not in dtypes:
                raise RunnerError(
                    f"{stored.file}: {self._shown(name)} must be {' or '.join(dtypes)}, "
                    f"got {stored.dtype}"
                )
            if stored.shape != shape and stored.shape not in other_shapes:
                raise RunnerError(
                    f"{stored.file}: {self._shown(name)} must have shape {list(shape)} to match "
                    f"{self._described_by}, got {list(stored.shape)}"
                )
        unused_modules = tuple(name for name in expected if name.endswith("."))
        for name, stored in self._tensors.items():
            if not (name in expected or name.endswith(unused) or name.startswith(unused_modules)):
                raise RunnerError(
                    f"{stored.file} holds {self._shown(name)}, "
                    f"which {self._described_by} does not call for"
                )

    def _stored_name(self, name: str) -> str:
        """The key in `_tensors`."""
        return name

    def _shown(self, name: str) -> str:
        """What an error calls the tensor with that key."""
        return name
