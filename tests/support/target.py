"""Guarded tensors, and calls that prove that nothing else was written."""

import dataclasses
import functools
import re

import pytest
import torch

from infini import ops
from infini.ops import _core
from tests.support import coverage, sanitizer

_GUARD_BYTES = 0 if sanitizer.IS_ACTIVE else 256
# NaN in every float type that has one, so that a stray read shows too; -1 as an integer.
_GUARD = 0xFF


def strides_of(shape, layout):
    """The strides and the first element's offset, in elements."""
    if layout == "transposed":
        return strides_of(shape[::-1], "contiguous")[0][::-1], 0
    step = 2 if layout == "strided" else 1
    padding = {"contiguous": 0, "offset": 0, "strided": 0, "odd": 1, "padded": 16}[layout]
    strides = []
    for size in reversed(shape):
        strides.insert(0, step)
        step = step * max(size, 1) + padding
    return tuple(strides), int(layout == "offset")


@dataclasses.dataclass
class _Buffer:
    memory: torch.Tensor  # Bytes.
    view_of_bytes: tuple  # The arguments of `as_strided` that select the tensor's own bytes.
    is_writable: bool


class Target:
    """One device, level and slot."""

    def __init__(self, device, level, slot, lends_workspace=False):
        self.device, self.level, self.slot = device, level, slot
        self.platform = self.counts_as = device
        self._lends_workspace = lends_workspace
        self._buffers = []

    def input(self, values, layout="contiguous"):
        """`values` on the device. No call may change them."""
        return self._place(torch.as_tensor(values), layout, is_writable=False)

    def inout(self, values, layout="contiguous"):
        """`values` on the device, for a call to change."""
        return self._place(torch.as_tensor(values), layout, is_writable=True)

    def output(self, shape, dtype, layout="contiguous"):
        """Poisoned with NaN, or with 0x5A bytes for a type that has none."""
        poison = _GUARD if dtype.is_floating_point or dtype.is_complex else 0x5A
        size = torch.Size(shape)
        values = torch.full((size.numel() * dtype.itemsize,), poison, dtype=torch.uint8)
        values = values.view(dtype) if size.numel() else torch.empty(0, dtype=dtype)
        return self.inout(values.reshape(size), layout)

    def run(self, operator, *args, **kwargs):
        """Calls, and gives the kernels that ran, such as `["avx2/Name"]`."""
        before = self._snapshot()
        try:
            kernels = self._call(operator, args, kwargs)
        finally:
            self._verify(before, allow_writes=True)
        coverage.note(self.counts_as, operator, kernels)
        return kernels

    def refuses(self, error, pattern, operator, *args, **kwargs):
        """The call raises `error` with a message that matches, and writes nothing."""
        before = self._snapshot()
        with pytest.raises(error, match=pattern):
            self._call(operator, args, kwargs)
        self._verify(before, allow_writes=False)

    def reports_bad_index(self, pattern, operator, *args, **kwargs):
        """The CPU refuses the call; a GPU stays in bounds, and `check_errors` raises."""
        if self.device == "cpu":
            self.refuses(ops.BadIndexError, pattern, operator, *args, **kwargs)
            return
        with pytest.raises(ops.BadIndexError, match=pattern):
            self.run(operator, *args, **kwargs)

    def _call(self, operator, args, kwargs):
        kwargs = {"implementation_index": self.slot, **kwargs}
        lends = self._lends_workspace and "workspace" not in kwargs
        run = self._run_in_least_workspace if lends else _core.kernels_run_by
        kernels = run(lambda **options: operator(*args, **kwargs, **options))
        ops.check_errors(self.device)
        return kernels

    def _run_in_least_workspace(self, call):
        """Grows a poisoned, unaligned workspace as the call asks. No refusal may write."""
        before, size, margin = self._snapshot(), 1, 257
        while True:
            memory = torch.full((size + 2 * margin,), _GUARD, dtype=torch.uint8, device=self.device)
            workspace = self._disguise(memory[margin:-margin])
            try:
                return _core.kernels_run_by(functools.partial(call, workspace=workspace))
            except ops.ArgumentError as error:
                if not (needed := re.search(r"workspace must have at least (\d+)", str(error))):
                    raise
                self._verify(before, allow_writes=False)
                size = int(needed[1])
            finally:
                margins = torch.cat([memory[:margin], memory[-margin:]]).cpu()
                assert (margins == _GUARD).all(), "stray write near the workspace"

    def _disguise(self, value):
        """What an operator is given for `value`."""
        return value

    def _place(self, values, layout, is_writable):
        shape, width = tuple(values.shape), values.element_size()
        strides, offset = strides_of(shape, layout)
        span = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
        memory = torch.full((span * width + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8)
        offset += _GUARD_BYTES // width
        memory.view(values.dtype).as_strided(shape, strides, offset).copy_(values)
        memory = memory.to(self.device)
        view_of_bytes = (*shape, width), (*(s * width for s in strides), 1), offset * width
        self._buffers.append(_Buffer(memory, view_of_bytes, is_writable))
        return memory.view(values.dtype).as_strided(shape, strides, offset)

    def _snapshot(self):
        return [buffer.memory.to("cpu", copy=True) for buffer in self._buffers]

    def _verify(self, before, allow_writes):
        for number, (buffer, expected) in enumerate(zip(self._buffers, before, strict=True)):
            after = buffer.memory.cpu()
            if allow_writes and buffer.is_writable:
                view = buffer.view_of_bytes
                expected.as_strided(*view).copy_(after.as_strided(*view))
            assert torch.equal(after, expected), f"stray write in or near tensor {number}"
