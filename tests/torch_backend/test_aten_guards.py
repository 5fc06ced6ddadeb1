"""Calls on which ATen alone would crash, hang, answer wrongly, or write before it raises."""

import os
import subprocess
import sys

import pytest
import torch
from torch import empty, eye, full, ones

from infini import ops
from tests.support import cases

ATEN = {"implementation_index": 8}
INT, LONG = torch.int32, torch.int64


@cases(
    "name, inputs, outputs, pattern",
    [
        ("arange", (1, 5, 0.5), [empty(8, dtype=LONG)], "step must be .* got 0.5"),
        (
            "native_batch_norm",
            (ones(2, 9000, 2), None, None, ones(2), ones(2), True, 0.1, 1e-5),
            [empty(2, 9000, 2), empty(9000), empty(9000)],
            r"running_mean must have .* 9000 channels .* got \[2\]",
        ),
        (
            "linalg_ldl_solve",
            (eye(5), full((5,), 10**8, dtype=INT), eye(5), False),
            [empty(5, 5)],
            "pivots must name rows 1 to 5, got 100000000",
        ),
        (
            "lu_unpack",
            (ones(0, 5, 5), ones(3, 5, dtype=INT), True, True),
            [empty(0, 5, 5)] * 3,
            r"LU_pivots must have shape \[0, 5\]",
        ),
        (
            "reflection_pad3d",
            (ones(1, 3, 3, 3, 3), []),
            [empty(1, 3, 3, 3, 3)],
            "padding must have 6",
        ),
        ("replication_pad2d", (ones(1, 3, 3), [1]), [empty(1, 3, 3)], "padding must have 4"),
        ("internal_logcumsumexp", (ones(3), 0), [empty(3).double()], "out must have"),
        ("mean", (ones(2, 3), [1], False, None), [empty(2, dtype=LONG)], "output type Long"),
        (
            "addbmm",
            (ones(2, 2), ones(1, 2, 2), ones(1, 2, 2), 1, 1),
            [empty(2, 2).double()],
            "type",
        ),
        ("gather", (ones(3), 0, torch.tensor([0, 9]), False), [empty(2)], "9"),
    ],
)
def test_it_is_refused_and_nothing_is_written(name, inputs, outputs, pattern):
    outputs = [torch.full_like(out, 7) for out in outputs]
    with pytest.raises(ops.Error, match=pattern):
        getattr(ops, name)(*inputs, *outputs, **ATEN)
    assert all((out == 7).all() for out in outputs)


@cases("dtype", [INT, LONG])
@cases("by", [-1, torch.tensor([1, -1])])
@cases(
    "name, mode, quotient",
    [
        ("div", ["trunc"], 1),
        ("div", ["floor"], 1),
        ("divide", ["trunc"], 1),
        ("floor_divide", [], 1),
        ("fmod", [], 0),
        ("remainder", [], 0),
    ],
)
def test_the_lowest_integer_over_minus_one_wraps_or_raises(name, mode, quotient, by, dtype):
    lowest, out = torch.iinfo(dtype).min, empty(2, dtype=dtype)
    by = by.to(dtype) if torch.is_tensor(by) else by
    try:
        getattr(ops, name)(full((2,), lowest, dtype=dtype), by, *mode, out, **ATEN)
    except ops.ArgumentError as error:
        assert f"input holds {lowest} where other holds -1" in str(error)
    else:
        assert out.tolist() == [quotient * lowest] * 2


@cases("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_add_wraps_unsigned_integers(device, dtype):
    top = torch.iinfo(dtype).max
    x, y = (torch.tensor(row, dtype=dtype).to(device) for row in ([top, 1], [3, top - 4]))
    out = torch.empty_like(x)
    ops.add(x, y, out, **ATEN)
    assert out.tolist() == [2, top - 3]
    with pytest.raises(ValueError, match="out must have shape"):
        ops.add(x, y, out[:1], **ATEN)


@cases("reduction", [(1, 1.0), (None, "mean", 1.0)])
def test_a_reduced_loss_goes_to_the_first_element_of_an_out_like_its_input(device, reduction):
    x, y, out = torch.randn(3, 2, 3, device=device)
    expected = out.clone()
    expected[0, 0] = torch.nn.functional.huber_loss(x, y)
    ops.huber_loss(x, y, *reduction, out, **ATEN)
    torch.testing.assert_close(out, expected)


FORKING_SCRIPT = """
import os, signal, sys, torch
from infini import ops

x = torch.ones(1 << 20)
ops.sin(x, x)
if (child := os.fork()) == 0:
    signal.alarm(60)
    ops.sin(x, x)
    os._exit(0 if torch.get_num_threads() == 2 else 1)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_forked_child_does_not_hang():
    command = [sys.executable, "-c", FORKING_SCRIPT]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
