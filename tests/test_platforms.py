"""`check`, the table of platforms, and what can be seen of the vendors' bridges without them."""

import subprocess
import sys
import types

import pytest
import torch

from infini import ops
from infini.ops import _check, _check_cases, _commands, _declarations, _intake
from scripts import platform_table


def test_the_table_is_current():
    page = platform_table.PAGE.read_text()
    assert platform_table.table() in page, "run scripts/platform_table.py"


def test_the_table_agrees_with_this_build(device):
    column = platform_table.COLUMNS["CPU" if device == "cpu" else "NVIDIA"]
    table = platform_table.slots_by_operator(column)
    assert table.keys() == _declarations.native().keys()
    for name, slots in table.items():
        active = getattr(ops, _declarations.class_name(name)).active_implementation_indices(device)
        assert active == [slot for slot in slots if slot != 16], name


def test_check_passes(device, capsys):
    assert _commands.main(["check", "--device", device]) == 0, capsys.readouterr().out
    assert "declined" not in capsys.readouterr().out


def test_check_calls_every_operator_but_the_forwards():
    current = {name for name, op in _declarations.native().items() if not op.deprecation}
    assert all(
        name.endswith("_infinilm") for name in current - _check_cases.calls(torch.half).keys()
    )


@pytest.mark.parametrize("spoil", [lambda t: t * 1.1, lambda t: t * torch.nan])
def test_check_notices_a_wrong_result(spoil):
    class Faulty(_check.TorchDevice):
        def fetch(self, placed):
            return spoil(placed)

    assert {outcome.status for outcome in _check.compare_operators(Faulty("cpu"))} == {"FAILED"}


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


@pytest.mark.parametrize(
    ("option", "variable"), [("CAMBRICON", "NEUWARE_HOME"), ("ASCEND", "ASCEND_HOME_PATH")]
)
def test_a_missing_sdk_is_named(option, variable, tmp_path):
    options = [f"-DWITH_{option}=ON", "-DWITH_NVIDIA=OFF", f"-D{variable}={tmp_path}"]
    command = ["cmake", "-S", platform_table.ROOT, "-B", tmp_path / "build", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert f"in {tmp_path}. Set {variable} to its folder" in " ".join(result.stderr.split())
