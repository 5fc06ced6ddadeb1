"""Other libraries' tensors keep their meaning on the way in, or are refused."""

import array
import contextlib
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

from infini import ops
from tests.support import cases


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


class OnlyMethods:
    """As a PyTorch from before the C exchange API."""

    def __init__(self, tensor):
        for name in ("data_ptr", "stride", "shape", "dtype", "device", "is_neg", "is_conj"):
            setattr(self, name, getattr(tensor, name))
        self.storage_offset, self.element_size = tensor.storage_offset, tensor.element_size


@cases("wrap", [lambda t: t, torch.nn.Parameter, OnlyDlpack, OnlyMethods])
def test_strided_views_are_used_in_place(device, wrap):
    a = torch.arange(6.0, device=device).view(2, 3).T
    b = torch.tensor([10.0, 99, 20, 99], device=device)[::2]
    out = torch.zeros(4, 3, device=device)
    ops.add(wrap(a), wrap(b), wrap(out[1:, 1:]))
    assert out.tolist() == [[0, 0, 0], [0, 10, 23], [0, 11, 24], [0, 12, 25]]


@cases("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.uint8])
def test_numpy_with_negative_strides(dtype):
    out = np.zeros(4, dtype)
    ops.add(np.arange(4).astype(dtype)[::-1], np.array([10, 20, 30, 40], dtype), out[::-1])
    assert out.tolist() == [40, 31, 22, 13]


def test_buffers_and_mixed_libraries():
    out = array.array("f", [0, 0])
    ops.add(np.float32([1, 2]), torch.ones(2), out)
    assert out.tolist() == [2, 3]


@cases("wrap", [lambda a: a, OnlyDlpack, memoryview])
def test_read_only_arrays_are_inputs_only(wrap):
    frozen, out = np.float32([1, 2]), np.zeros(2, np.float32)
    frozen.flags.writeable = False
    ops.add(wrap(frozen), wrap(frozen), out)
    assert out.tolist() == [2, 4]
    with pytest.raises(ValueError, match="out must be writable"):
        ops.add(out, out, wrap(frozen))
    assert frozen.tolist() == [1, 2]


def check_lazy_flags_are_refused(wrap=lambda t: t):
    conjugate, out = torch.tensor([1 + 2j, 3 + 4j]).conj(), torch.zeros(2, dtype=torch.complex64)
    with pytest.raises(ValueError, match=r"add: other cannot be used: .*resolve_neg"):
        ops.add(torch.zeros(2), wrap(conjugate.imag), torch.zeros(2))
    with pytest.raises(ValueError, match="resolve_neg"):
        ops.add(wrap(torch._neg_view(torch.ones(2)).detach()), torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match=r"copy: src cannot be used: .*resolve_conj"):
        ops.copy(wrap(conjugate), False, out)
    ops.copy(wrap(conjugate.resolve_conj()), False, out)
    return out.tolist() == [1 - 2j, 3 - 4j]


@cases("wrap", [lambda t: t, OnlyMethods])
@cases("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.device("cpu")])
def test_lazy_negation_and_conjugation_are_refused(wrap, mode):
    with mode():
        assert check_lazy_flags_are_refused(wrap)


def test_lazy_flags_are_refused_in_a_daemon_thread():
    passed = []
    thread = threading.Thread(target=lambda: passed.append(check_lazy_flags_are_refused()))
    thread.daemon = True
    thread.start()
    thread.join()
    assert passed == [True]


def slice_of_freed_storage(device):
    whole = torch.ones(8, device=device)
    part = whole[4:]
    whole.untyped_storage().resize_(0)
    return part


def slice_of_fake_tensor(device):
    with torch._subclasses.FakeTensorMode():
        return torch.empty(2**36, device=device)[-4:]


def slice_of_wrapper(device):
    """What a DTensor is made of."""

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *arguments: NotImplemented)

    indexed = torch.empty(0, device=device).device
    return torch.Tensor._make_wrapper_subclass(Wrapper, [4], [1], 4, device=indexed)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@cases("wrap", [lambda t: t, OnlyMethods])
@cases("make", [slice_of_freed_storage, slice_of_fake_tensor, slice_of_wrapper])
def test_an_offset_into_no_memory_is_refused(device, make, wrap):
    hollow, real = wrap(make(device)), torch.ones(4, device=device)
    with pytest.raises(ops.ArgumentError, match=r"relu: input has shape \[4\] but a null pointer"):
        ops.relu(hollow, real)
    with pytest.raises(ops.ArgumentError, match=r"relu: out has shape \[4\] but a null pointer"):
        ops.relu(real, hollow)


@cases(
    "make, pattern",
    [
        (lambda: np.ones(2, ">f4"), "byte order"),
        (lambda: np.ones(2, object), "no dtype named 'object'"),
        (lambda: np.ones(2, "f4, i1")["f0"], "strides must be whole elements of 4 bytes, got 5"),
        (lambda: np.zeros(9, np.uint8)[1:].view(np.float32), "must start at a multiple of 4"),
        (lambda: np.ma.ones(2, np.float32), "mask"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2).to_sparse(), "cannot be used"),
        (lambda: torch.ones([1] * 17), "rank must be at most 16, got 17"),
    ],
)
def test_what_cannot_be_viewed_is_refused(make, pattern):
    out = torch.zeros(2)
    with pytest.raises(ops.ArgumentError, match=f"add: other.*{pattern}"):
        ops.add(torch.ones(2), make(), out)
    assert not out.any()


@cases(
    "views, pattern",
    [
        (lambda x: (x[:4], x[1:5]), r"out \[4\] must not overlap input \[4\], unless"),
        (lambda x: (x[:4], x[::2]), "must not overlap input"),
        (lambda x: (x[:1], x[:4]), "must not overlap input"),
        (lambda x: (x[:4], x[4:5].expand(4)), r"out must not overlap itself.*strides \[0\]"),
        (lambda x: (x[:2], x[4:].as_strided((2, 2), (1, 1))), "out must not overlap itself"),
    ],
)
def test_overlap_is_refused(target, views, pattern):
    input, out = views(target.inout(torch.arange(8.0)))
    target.refuses(ValueError, pattern, ops.add, input, target.input([1.0]), out)


def test_interleaved_slices_do_not_overlap(target):
    x = target.inout(torch.arange(6.0))
    target.run(ops.add, x[::2], x[::2], x[1::2])
    assert x.tolist() == [0, 0, 2, 4, 4, 8]


@pytest.mark.cuda
def test_devices_must_agree():
    x = torch.ones(2, device="cuda")
    with pytest.raises(ValueError, match=r"other must be on nvidia:0 .*, got cpu"):
        ops.add(x, x.cpu(), x)
