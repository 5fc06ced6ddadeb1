"""Tables of cases, with ids that show each row's shape and dtype."""

import pytest
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# See `target.strides_of`.
LAYOUTS = ["contiguous", "padded", "odd", "offset", "strided", "transposed"]


def case_id(value):
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list) and all(isinstance(size, int) for size in value):
        return "x".join(map(str, value)) or "scalar"
    if isinstance(value, dict):
        return ",".join(f"{key}={case_id(item) or item}" for key, item in value.items()) or "plain"
    if isinstance(value, torch.Tensor):
        return f"{case_id(value.dtype)}[{case_id(value.shape)}]"
    return None


def cases(names, rows):
    """`pytest.mark.parametrize` with readable ids."""
    return pytest.mark.parametrize(names, rows, ids=case_id)


def smoke(*row):
    """A row that `pytest -m smoke` runs too."""
    return pytest.param(*row, marks=pytest.mark.smoke)
