"""`check`, the table of platforms, and what can be seen of the vendors' bridges without them."""

import re
import sys
import types

import pytest
import torch

from infini import ops
from infini.ops import _check, _commands, _declarations, _intake
from infini.ops._records import records
from scripts import platform_table


def test_the_table_agrees_with_this_build(device):
    """`make platform-table` reads the registries with no device. Here one answers."""
    lines = platform_table.TABLE.search(platform_table.PAGE.read_text())[0].splitlines()[2:]
    for name, cpu, nvidia, *_ in (line.strip("| ").split(" | ") for line in lines):
        slots = map(int, re.findall(r"\d+", cpu if device == "cpu" else nvidia))
        operator = getattr(ops, _declarations.class_name(name.strip("`")))
        assert {*operator.active_implementation_indices(device), 16} == {*slots, 16}, name


def test_check_passes(device, capsys):
    assert _commands.main(["check", "--device", device]) == 0, capsys.readouterr().out
    assert "declined" not in capsys.readouterr().out


def test_check_calls_every_operator_but_the_aliases():
    called = {outcome.operator for outcome in _check.compare_operators(_check.TorchDevice("cpu"))}
    assert called == {name for name in _declarations.native() if not _declarations.is_alias(name)}


@pytest.mark.parametrize("name", ["cpu", "cpu:0"], ids=["the CPU", "as another device"])
@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("change", [lambda t: t * 1.1 + 1, lambda t: t * torch.nan])
def test_check_notices_a_wrong_tensor(change, side, name):
    class Faulty(_check.TorchDevice):
        def execute(self, call, slot=0):
            results = super().execute(call, slot)
            setattr(results, victim, change(getattr(results, victim)))
            return results

    victim = "input" if side == "inputs" else "out"
    for operator in ("add", "rms_norm", "linear", "argmax"):
        assert _check._find_fault(records()[operator], "float16", Faulty(name), 0)
        assert not _check._find_fault(records()[operator], "float16", _check.TorchDevice(name), 0)


def test_check_names_a_missing_device(capsys):
    assert _commands.main(["check", "--device", "npu"]) == 1
    assert "has no device npu" in capsys.readouterr().err


def vendor_tensor(kind):
    device = types.SimpleNamespace(type=kind, index=1)
    members = {"data_ptr": lambda: 512, "shape": (2,), "stride": lambda: (1,)}
    return types.SimpleNamespace(device=device, dtype=torch.half, **members)


@pytest.mark.parametrize("kind", ["mlu", "npu", "musa"])
def test_a_vendors_tensor_brings_its_current_stream(kind, monkeypatch):
    def current_stream(index):
        return types.SimpleNamespace(**{f"{kind}_stream": 4096 + index})

    monkeypatch.setattr(torch, kind, types.SimpleNamespace(current_stream=current_stream), False)
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(get_npu_format=lambda _: 2))
    exported = _intake.export(vendor_tensor(kind))
    assert exported.source == (512, (2,), (1,), "float16", kind, 1)
    assert exported.stream == 4097


def test_a_tiled_npu_tensor_is_refused(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "torch_npu", types.SimpleNamespace(get_npu_format=lambda _: 29)
    )
    with pytest.raises(ops.ArgumentError, match="input cannot be used: its NPU format 29"):
        ops.relu(vendor_tensor("npu"), vendor_tensor("npu"))
