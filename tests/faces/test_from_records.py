"""Each record's sample call through `functional` and `torch.ops.infini`."""

import inspect

import ml_dtypes  # noqa: F401  (Teaches NumPy the names of the narrow floats.)
import pytest
import torch
from torch.utils._pytree import tree_leaves

from infini.ops import _declarations, functional
from infini.ops._records import TorchDevice
from infini.ops._records.device import map_tensors
from tests.faces.tracing import Calls, assert_traces_with_unknown_sizes
from tests.support import case_id
from tests.support.records import each_record, is_no_alias, sample_call

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def functional_call(record, call):
    """The function, and its keywords: those of the sample that it has names for."""
    function = getattr(functional, _declarations.functional_name(record.name))
    parameters = inspect.signature(function).parameters
    is_overloaded = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    keywords = {
        name: value
        for name, value in call.arguments.items()
        if name in parameters or (is_overloaded and name not in call.written())
    }
    return function, keywords | record.functional_keywords(call.values)


def verify_functional(record, device, place, fetch, wrap=lambda function: function):
    call = sample_call(record, device)
    function, keywords = functional_call(record, call)
    # Every library takes a dtype by its name.
    names = {k: case_id(v) for k, v in keywords.items() if isinstance(v, torch.dtype)}
    placed = map_tensors(place, keywords | names)
    returned = [leaf for leaf in tree_leaves(wrap(function)(**placed)) if leaf is not None]
    results = {name: placed[name] for name in call.written() if name in placed}
    fresh = [x for x in returned if not any(x is result for result in results.values())]
    results |= zip([name for name in call.written() if name not in placed], fresh, strict=True)
    results = {name: fetch(result) for name, result in results.items()}
    for name, result in results.items():
        assert (result.shape, result.dtype) == (
            call.arguments[name].shape,
            call.arguments[name].dtype,
        )
    record.verify(call.values, TorchDevice(device).results(call, results))


@each_record(is_no_alias)
def test_functional(record, device):
    verify_functional(record, device, TorchDevice(device).place, torch.Tensor.cpu)


@each_record(is_no_alias)
def test_functional_on_numpy(record):
    def place(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        bits = TorchDevice("cpu").place(tensor).view(getattr(torch, f"int{8 * tensor.itemsize}"))
        return bits.numpy().view(name)

    def fetch(array):
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    verify_functional(record, "cpu", place, fetch)


@each_record(is_no_alias)
def test_functional_compiled_for_any_size(record):
    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")

    torch.compiler.reset()
    verify_functional(record, "cpu", TorchDevice("cpu").place, torch.Tensor.cpu, compiled)


@each_record(is_no_alias)
def test_functional_never_branches_on_a_size(record):
    function, keywords = functional_call(record, sample_call(record))
    assert_traces_with_unknown_sizes(function, (), keywords, record.known_shapes)


@each_record()
def test_opcheck(record, device):
    # The check compares outputs, so none may start as NaN.
    call = sample_call(record, device)
    arguments = map_tensors(
        lambda x: x.masked_fill(x != x, 0) if x.itemsize > 1 else x, call.positional()
    )
    with Calls() as recorded:
        packet = getattr(torch.ops.infini, record.name)
        packet(*map_tensors(TorchDevice(device).place, arguments).values())
    ((operator, args),) = recorded.calls
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}
