"""The operators' records as rows of a test."""

import pytest

from infini.ops import _declarations
from infini.ops._records import Call, Make, TorchDevice, records


def each_record(keep=lambda record: True):
    chosen = {name: record for name, record in records().items() if keep(record)}
    return pytest.mark.parametrize("record", chosen.values(), ids=list(chosen))


def is_no_alias(record):
    return not _declarations.is_alias(record.name)


def sample_call(record, device="cpu", dtype=None):
    make = Make(dtype or record.dtypes[0], TorchDevice(device))
    return Call(record.name, record.sample(make))
