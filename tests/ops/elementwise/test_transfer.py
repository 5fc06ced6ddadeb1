"""`copy` between the host and each target. A NumPy array stays on the host in the emulator too."""

import numpy as np
import torch

from infini import ops
from tests.support import assert_same_bits, cases


def on_host(values, is_strided):
    return np.asfortranarray(values) if is_strided else values


@cases("layout", ["contiguous", "odd"])
@cases("is_strided", [False, True])
def test_upload(target, layout, is_strided):
    values = torch.randn(6, 40)
    out = target.output(values.shape, torch.float16, layout)
    target.run(ops.copy, on_host(values.numpy(), is_strided), False, out)
    assert_same_bits(out, values.half())


@cases("layout", ["contiguous", "odd"])
@cases("is_strided", [False, True])
def test_download(target, layout, is_strided):
    values = torch.randn(6, 40).half()
    out = on_host(np.full((6, 40), np.nan, np.float32), is_strided)
    target.run(ops.copy, target.input(values, layout), False, out)
    assert_same_bits(torch.from_numpy(out).contiguous(), values.float())
