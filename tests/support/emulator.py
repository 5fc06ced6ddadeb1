"""The portable GPU kernels on the CPU, through the libraries of `tests/emulator/`."""

import ctypes
import functools
import types
from pathlib import Path

import pytest
import torch

from infini import ops
from infini.ops import _core
from tests.support.target import Target

# The platform that each warp width registers as, as in `tests/emulator/CMakeLists.txt`.
PLATFORMS = {32: "iluvatar", 64: "hygon", 128: "moore"}
WIDTH_WITH_WORKSPACE, WIDTH_WITH_SMALL_GRIDS = 64, 128
# For the tests marked `one_width`. Most vendors have it, and NVIDIA's GPUs cover 32.
ONE_WIDTH = 64


@functools.cache
def load(folder, warp_size):
    if _core.device_count(PLATFORMS[warp_size]):
        raise RuntimeError(f"the emulator needs a build without {PLATFORMS[warp_size]}")
    return ctypes.CDLL(str(Path(folder, f"libemulator{warp_size}.so").resolve()))


class EmulatedTarget(Target):
    """Keeps its tensors on the CPU, and passes them off as the emulated platform's in a call."""

    def __init__(self, warp_size):
        # To PyTorch this is the CPU; a test that compares it with "cpu" expects a GPU's ways.
        super().__init__("cpu:0", "portable", 0, lends_workspace=warp_size == WIDTH_WITH_WORKSPACE)
        self.platform, self.counts_as = PLATFORMS[warp_size], "emulator"

    def _call(self, operator, args, kwargs):
        args = [self._disguise(value) for value in args]
        kwargs = {name: self._disguise(value) for name, value in kwargs.items()}
        try:
            kernels = super()._call(operator, args, kwargs)
        except ops.BackendError as error:
            if "too much work for the emulator" in str(error):
                pytest.skip(str(error))  # Such a case is left to real GPUs.
            raise
        ops.check_errors(self.platform)
        return kernels

    def _disguise(self, value):
        if isinstance(value, list | tuple):
            return [self._disguise(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        names = "data_ptr", "shape", "stride", "dtype"
        device = types.SimpleNamespace(type=self.platform, index=0)
        return types.SimpleNamespace(
            device=device, **{name: getattr(value, name) for name in names}
        )
