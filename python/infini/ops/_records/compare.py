"""How a result is held against its reference."""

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


def require(condition: object, fault: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise AssertionError(fault)


def assert_close(
    actual: torch.Tensor, expected: object, *, scale: float = 0.0, terms: float = 1
) -> None:
    """Compares a result with its float64 value. NaN must meet NaN, and integers be equal.

    `scale` is the size of the numbers that cancelled to make a result, if any did. `terms` is the
    length of the longest fp32 sum behind it.
    """
    actual, exact = actual.cpu(), torch.as_tensor(expected).cpu()
    rounded = exact.to(actual.dtype)
    if not actual.dtype.is_floating_point:
        torch.testing.assert_close(actual, rounded, rtol=0, atol=0)
        return
    rtol = _TOLERANCE[actual.dtype]
    if actual.dtype != torch.float64:
        rtol += 2**-24 * math.sqrt(terms)
    format_ = torch.finfo(actual.dtype)
    atol = max(rtol * scale, format_.tiny * format_.eps)
    exact = torch.where(rounded.isinf(), rounded.double(), exact.double())
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def assert_same_bits(actual: torch.Tensor, expected: torch.Tensor) -> None:
    kinds = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (actual, expected)]
    require(kinds[0] == kinds[1], f"got {kinds[0]}, expected {kinds[1]}")
    got, wanted = (
        tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for tensor in (actual, expected)
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_same_numbers(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The same bits, except that any NaN meets any other."""
    is_nan = expected.to(torch.complex128).isnan()
    require(torch.equal(actual.cpu().to(torch.complex128).isnan(), is_nan), "NaN is misplaced")
    assert_same_bits(actual.cpu()[~is_nan], expected[~is_nan])
