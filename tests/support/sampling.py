"""What the cases of the sampling operators share."""

import functools
import math

import numpy as np
import torch

from infini.ops._records import Values, records
from infini.ops._records.record import values_of
from infini.ops._records.sampling.reference import Distribution

# A GPU ranks up to 512 candidates directly, and selects among more.
FILTERS = [
    (0, 1.0),
    (1, 1.0),
    (2, 1.0),
    (50, 0.9),
    (400, 0.99),
    (512, 1.0),
    (513, 0.5),
    (3000, 0.95),
    (-1, 0.9),
    (2**31 - 1, 0.3),
    (0, 1e-8),
]

SHAPES_OF_ROW = {
    "normal": lambda size: torch.randn(size),
    "peaked": lambda size: torch.randn(size) * 6,
    "flat": lambda size: torch.randn(size) * 1e-4,
    "equal": lambda size: torch.full((size,), -3.0),
    "few values": lambda size: torch.randint(-2, 2, (size,)) * torch.randn(size).sign(),
    "masked": lambda size: torch.randn(size).where(torch.arange(size) % 97 == 0, -math.inf),
    # Four octaves apart, tokens of different bins have the same tag on a GPU.
    "terraced": lambda size: (
        -math.log(16) * (torch.arange(size) * 7 % size + 1).log10().ceil() * 1.0001
    ),
    "ascending": lambda size: torch.linspace(-60, 10, size),
}


@functools.cache
def row_of(size, shape, dtype):
    logits = SHAPES_OF_ROW[shape](size).to(dtype)
    return logits, Distribution(logits)


def assert_fits(tokens, probabilities):
    """No impossible token, and a chi-square test at the level 1e-5."""
    counts = np.bincount(tokens.cpu().numpy(), minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    counts, expected = counts[probabilities > 0], probabilities[probabilities > 0] * len(tokens)
    assert expected.min() > 5
    statistic = torch.tensor(((counts - expected) ** 2 / expected).sum())
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 1e-5


def filter_tensors(target, filters):
    k, p = zip(*filters, strict=True)
    return target.input(k), target.input(torch.tensor(p, dtype=torch.float64))


def repeated(target, row, count):
    return target.input(row).expand(count, -1)


def run_and_verify(target, operator, **arguments):
    """Holds a call against its operator's record, and gives the kernels that ran."""

    def fetch():
        return {k: x if x is None else x.to("cpu", copy=True) for k, x in arguments.items()}

    before = values_of(operator.__name__, fetch())
    kernels = target.run(operator, **arguments)
    records()[operator.__name__].verify(before, Values(**vars(before) | fetch()))
    return kernels


def refuses(target, error, pattern, operator, tensors):
    placed = {name: x if x is None else target.inout(x) for name, x in tensors.items()}
    target.refuses(error, pattern, operator, **placed)
