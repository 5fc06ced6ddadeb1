"""Puts a call's tensors on a device, in random layouts between guards, and runs it."""

import math
import re

import torch

from infini import ops
from infini.ops._records import Call, TorchDevice

_GUARD_BYTES = 256


def _bytes_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return flat.view(torch.uint8).view(*tensor.shape, tensor.itemsize)


class View:
    """A tensor that can have negative strides too. The library reads it by its methods."""

    def __init__(self, values, device, strides, offset=0):
        self.shape, self.dtype, self._strides = values.shape, values.dtype, tuple(strides)
        places = torch.zeros(self.shape, dtype=torch.int64)
        for dim, (size, stride) in enumerate(zip(self.shape, strides, strict=True)):
            places += (torch.arange(size) * stride).view(-1, *[1] * (values.ndim - dim - 1))
        low, high = (int(x) for x in places.aminmax()) if places.numel() else (0, 0)
        guard = _GUARD_BYTES // values.itemsize
        self._first = guard + offset - low
        self._places = places + self._first
        size = self._first + high + 1 + guard
        self._before = torch.full((size, values.itemsize), 0xFF, dtype=torch.uint8)
        self._before[self._places] = _bytes_of(values)
        self._memory = self._before.to(device, copy=True)
        self.device = self._memory.device

    def data_ptr(self):
        return self._memory[self._first].data_ptr()

    def stride(self):
        return self._strides

    def is_neg(self):
        return False

    def is_conj(self):
        return False

    def read(self):
        return self._memory.cpu()[self._places].view(self.dtype)[..., 0]

    def has_changed(self, outside_only=False):
        """Since this was last asked."""
        now = self._memory.to("cpu", copy=True)
        before, self._before = self._before, now
        if outside_only:
            before[self._places] = now[self._places]
        return not torch.equal(before, now)


def _random_layout(draw, values, style):
    """Strides and an offset. The "aligned" style keeps what fast kernels ask for."""
    dims = list(reversed(range(values.ndim)))
    is_wild = style == "wild" and draw.flag()
    if is_wild and draw.flag():
        dims = draw.order(values.ndim)
    strides, step = [0] * values.ndim, draw.one_of(1, 1, 3) if is_wild else 1
    paddings = (0, 1, 8) if is_wild else (0, 16) if style == "aligned" else (0,)
    for dim in dims:
        size = values.shape[dim]
        if values.stride(dim) == 0 and size > 1:
            continue
        strides[dim] = step * (draw.one_of(1, 1, -1) if is_wild else 1)
        if size == 1 and is_wild:
            strides[dim] = draw.one_of(step, 0, 2**40 + 1)
        step = step * max(size, 1) + draw.one_of(*paddings)
    return strides, draw.integer(0, 3) if is_wild else 0


def _alias_set(parameter):
    return set(re.findall(r"[a-z](?=[|!)])", parameter.type.partition("(")[2]))


class PlacedCall:
    """A record's random call. `drawn` has it on the CPU, and `arguments` on the device."""

    def __init__(self, draw, device, record):
        self.operator, self.device, self.record = getattr(ops, record.name), device, record
        self.drawn = Call(record.name, record.random(draw))
        self.parameters = self.drawn.parameters
        self._draw, self._style = draw, draw.one_of("wild", "aligned", "contiguous")
        self._views = []
        self.arguments = {
            name: self.place(value, name in record.dense)
            for name, value in self.drawn.arguments.items()
        }

    def place(self, value, is_dense=False):
        if isinstance(value, list):
            return [self.place(item, is_dense) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        layout = _random_layout(self._draw, value, "contiguous" if is_dense else self._style)
        self._views.append(View(value, self.device, *layout))
        return self._views[-1]

    def is_written(self, name):
        return self.parameters[name].is_mutable and name not in self.record.only_read(
            self.arguments
        )

    def tensor_names(self, *, mutable):
        return [
            name
            for name, value in self.arguments.items()
            if isinstance(value, View) and self.parameters[name].is_mutable == mutable
        ]

    def may_alias(self, output, input):
        return bool(_alias_set(self.parameters[output]) & _alias_set(self.parameters[input]))

    def work_in_place(self):
        """Makes the first output exactly one of the inputs, if the schema allows it."""
        for output in self.tensor_names(mutable=True)[:1]:
            for input in self.tensor_names(mutable=False):
                old, new = self.arguments[output], self.arguments[input]
                repeats = any(
                    n > 1 and s == 0 for n, s in zip(new.shape, new.stride(), strict=True)
                )
                is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
                if self.may_alias(output, input) and is_alike and not repeats:
                    self.arguments[output] = new
                    return

    def run(self, **changes):
        """Calls, and proves that only outputs were written, and nothing if it was refused."""
        arguments = self.arguments | changes
        outputs = [arguments[name] for name in arguments if self.is_written(name)]
        try:
            self.operator(**arguments, implementation_index=0)
        except Exception:
            assert not any(view.has_changed() for view in self._views), "a refused call wrote"
            raise
        try:
            ops.check_errors(self.device)
        finally:
            for view in self._views:
                is_output = any(view is output for output in outputs)
                assert not view.has_changed(outside_only=is_output), "stray write"

    def verify(self):
        written = {name: self.arguments[name].read() for name in self.tensor_names(mutable=True)}
        self.record.verify(self.drawn.values, TorchDevice(self.device).results(self.drawn, written))


def has_elements(view):
    return math.prod(view.shape) > 0
