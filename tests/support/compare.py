import math

import torch

# Relative error allowed for one result. For the narrow types it is one unit in the last place,
# twice the error of rounding once; for the wide ones it covers a few operations.
_TOLERANCE = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 2**-20,
    torch.float64: 2**-48,
}


def assert_close(actual, expected, *, scale=0.0, terms=1):
    """Compares a result with its float64 value. NaN must meet NaN, and integers be equal.

    `scale` is the size of the numbers that cancelled to make a result, if any did. `terms` is the
    length of the longest fp32 sum behind it.
    """
    actual, expected = actual.cpu(), torch.as_tensor(expected).cpu()
    if not actual.dtype.is_floating_point:
        torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0)
        return
    rtol = _TOLERANCE[actual.dtype]
    if actual.dtype != torch.float64:
        rtol += 2**-24 * math.sqrt(terms)
    format_ = torch.finfo(actual.dtype)
    atol = max(rtol * scale, format_.smallest_normal * format_.eps)
    overflows = expected.to(actual.dtype).isinf()
    expected = torch.where(overflows, expected.to(actual.dtype).double(), expected.double())
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    flat = [
        t.cpu().reshape(-1).clone(memory_format=torch.contiguous_format) for t in (actual, expected)
    ]
    as_bytes = [t.view(torch.uint8) for t in flat]
    torch.testing.assert_close(*as_bytes, rtol=0, atol=0)
