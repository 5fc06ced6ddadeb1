"""Every operator has a record, and what the record says of it is true."""

import subprocess
import sys

import pytest
import torch

from infini import ops
from infini.ops import _declarations, functional
from infini.ops._records import FLOATS, TorchDevice, records, size_bytes
from scripts import operator_table
from tests.support.records import each_record, sample_call
from tests.test_layout import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Casting complex")

CPU = TorchDevice("cpu")


def test_every_operator_has_a_record():
    assert records().keys() == _declarations.native().keys()


def test_every_operator_but_the_aliases_has_a_functional_form():
    names = [name for name in _declarations.native() if not _declarations.is_alias(name)]
    assert set(map(_declarations.functional_name, names)) - set(functional.__all__) == set()


def test_what_is_an_alias():
    for name in ("swiglu", "causal_softmax", "relu_infinilm", "paged_attention_infinilm"):
        assert _declarations.is_alias(name)
    for name in ("relu", "causal_softmax_infinilm", "top_k_top_p_sample_infinilm"):
        assert not _declarations.is_alias(name)


def test_records_and_functional_forms_lie_in_the_families():
    assert {record.family for record in records().values()} == FAMILIES
    for name, record in records().items():
        if not _declarations.is_alias(name):
            function = getattr(functional, _declarations.functional_name(name))
            assert function.__module__ == f"infini.ops.functional._{record.family}", name


def test_the_list_of_operators_is_current():
    assert operator_table.table() in operator_table.PAGE.read_text(), (
        "run scripts/operator_table.py"
    )


@each_record()
def test_the_sample_meets_the_reference_in_each_dtype(record):
    for dtype in record.dtypes:
        call = sample_call(record, dtype=dtype)
        record.verify(call.values, CPU.execute(call))


@each_record()
def test_the_sample_is_refused_in_other_dtypes(record):
    for dtype in {*FLOATS, "float64", "int32"} - set(record.dtypes):
        with pytest.raises(ops.ArgumentError):
            CPU.execute(sample_call(record, dtype=dtype))


def wrong(tensor):
    if tensor.dtype == torch.bool:
        return ~tensor
    return (tensor.double() * 1.2 + 1).to(tensor.dtype)


@each_record()
def test_the_reference_notices_any_wrong_output(record):
    call = sample_call(record)
    assert call.written()
    for name in call.written():
        results = CPU.execute(call)
        setattr(results, name, wrong(getattr(results, name)))
        with pytest.raises((AssertionError, ops.BadIndexError)):
            record.verify(call.values, results)


@each_record()
def test_the_cost_is_within_what_the_call_could_move(record):
    call = sample_call(record)
    assert 0 < record.cost(call.values).bytes_moved <= 2 * size_bytes(*call.arguments.values())


@pytest.mark.parametrize(
    ("name", "bytes_moved", "flops"),
    [
        ("rms_norm", 4 * 328 * (5 + 1 + 5), 0),
        ("fused_add_rms_norm", 4 * 328 * (4 * 5 + 1), 0),
        ("linear", 4 * (5 * 328 + 48 * 328 + 48 + 5 * 48), 2 * 5 * 48 * 328),
        # Two sequences of 34 and 16 keys, with 4 heads, 2 KV heads and 64 elements in each.
        ("flash_attn_with_kvcache", 4 * 64 * (2 * 2 * 4 + 2 * 50 * 2), 4 * 64 * 4 * 50),
        ("flash_attn_varlen_func", 4 * 64 * (2 * 5 * 4 + 2 * 50 * 2), 4 * 64 * 4 * (67 + 45)),
    ],
)
def test_costs_worked_out_by_hand(name, bytes_moved, flops):
    record = records()[name]
    assert record.cost(sample_call(record).values) == (bytes_moved, flops)


def test_check_needs_no_test_tool_and_no_recent_dtype(tmp_path):
    script = """
import sys, torch
sys.modules.update(dict.fromkeys(["pytest", "hypothesis", "tests"]))
del torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64
from infini.ops._commands import main
sys.exit(main(["check", "--device", "cpu"]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
