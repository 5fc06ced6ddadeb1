"""Which calls of `torch.ops.infini` pass PyTorch's dispatcher by, and that nothing shows it."""

import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import infini.ops.torch
from infini import ops
from infini.ops import _declarations
from infini.ops import functional as F
from tests.faces.tracing import Calls

MODES = [torch.inference_mode, torch.no_grad, torch.enable_grad]


def spy_on(monkeypatch, name, function=lambda **arguments: None):
    """Lists the calls that reach `infini.ops`, as `(by the shortcut, arguments)`."""
    calls = []

    def spy(**arguments):
        calls.append((sys._getframe(1).f_globals is not vars(infini.ops.torch), arguments))
        function(**arguments)

    monkeypatch.setattr(ops, name, spy)
    return calls


@pytest.fixture
def adds(monkeypatch):
    return spy_on(monkeypatch, "add", ops.add)


def routes(calls):
    return ["shortcut" if is_shortcut else "dispatcher" for is_shortcut, _ in calls]


def sample(argument):
    """Not the default, which the dispatcher would leave out."""
    kind = re.sub(r"Optional\[(.*)\]", r"\1", str(argument.real_type))
    return {
        "Tensor": torch.ones(2),
        "List[Tensor]": [torch.ones(2)],
        "List[int]": [7],
        "List[float]": [0.5],
        "ScalarType": torch.int8,
        "str": "text",
        "bool": not argument.default_value,
        "float": 0.5,
    }.get(kind, 7)


@pytest.mark.parametrize("name", sorted(_declarations.native()))
def test_every_overload_binds_as_in_the_dispatcher(name, monkeypatch):
    calls = spy_on(monkeypatch, name)
    packet = getattr(torch.ops.infini, name)

    def outcome(function, parameters, positional):
        values = {parameter.name: sample(parameter) for parameter in parameters}
        keywords = dict(reversed(list(values.items())[positional:]))
        function(*list(values.values())[:positional], **keywords)
        is_shortcut, arguments = calls.pop()
        origins = {id(x): key for key, x in values.items() if isinstance(x, torch.Tensor)}
        bound = {key: origins.get(id(x)) or repr(x) for key, x in arguments.items()}
        return is_shortcut, bound, [getattr(x, "_version", None) for x in values.values()]

    for overload in (getattr(packet, each) for each in packet.overloads()):
        every = overload._schema.arguments
        required = [parameter for parameter in every if not parameter.has_default_value()]
        for function in (overload, packet):
            for form in [(every, len(every)), (required, len(required)), (every, 1)]:
                is_shortcut, *ours = outcome(function, *form)
                with forward_ad.dual_level():
                    is_shortcut_too, *theirs = outcome(function, *form)
                assert (is_shortcut, is_shortcut_too) == (True, False), overload
                assert ours == theirs, overload


class Marked(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Marked])
def test_an_ordinary_call_takes_the_shortcut(kind, mode, adds, device):
    x, out = (
        torch.Tensor._make_subclass(kind, torch.ones(2, device=device)),
        torch.ones(2).to(device),
    )
    with mode(), torch.autocast(device):
        torch.ops.infini.add(x, x, 3, out)
    assert (routes(adds), out.tolist()) == (["shortcut"], [4, 4])
    assert (x._version, out._version) == (0, mode is not torch.inference_mode)


def test_an_inference_tensor_has_no_version_to_increment(adds):
    with torch.inference_mode():
        out = torch.empty(2)
    torch.ops.infini.add(torch.ones(2), torch.ones(2), out)
    assert (routes(adds), out.tolist()) == (["shortcut"], [2, 2])


@pytest.mark.parametrize("mode", MODES)
def test_a_gradient_needs_the_dispatcher_only_while_gradients_are_on(mode, monkeypatch):
    calls = spy_on(monkeypatch, "cat", ops.cat)
    x, out = torch.ones(1, requires_grad=True), torch.empty(3)
    with mode():
        torch.ops.infini.cat([torch.ones(2), x], out)
    assert out.requires_grad == (mode is torch.enable_grad)
    assert routes(calls) == ["dispatcher" if out.requires_grad else "shortcut"]


def test_a_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(ops.UnsupportedError, match="relu has no gradient"):
        torch.ops.infini.relu(forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.empty(2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("watcher", [torch.autograd.profiler.profile, enable_python_dispatcher])
def test_a_watched_call_goes_to_the_dispatcher(watcher, mode, adds):
    x = torch.ones(2)
    with mode():
        with watcher():
            torch.ops.infini.add(x, x, x)
        torch.ops.infini.add(x, x, x)
    assert (routes(adds), x.tolist()) == (["dispatcher", "shortcut"], [4, 4])


@pytest.mark.parametrize("mode", MODES)
def test_a_dispatch_mode_sees_the_calls_of_its_own_thread(mode, adds):
    def add():
        x = torch.ones(2)
        torch.ops.infini.add(x, x, x)

    def watch():
        with mode(), Calls() as watched:
            add()
        return len(watched.calls)

    with ThreadPoolExecutor(1) as other:
        assert (watch(), other.submit(watch).result()) == (1, 1)
        with Calls():
            other.submit(add).result()
    assert routes(adds)[-1] == "shortcut"


def test_tracers_and_torchscript_see_the_call():
    def relu(x):
        out = torch.zeros_like(x)
        torch.ops.infini.relu(x, out)
        return out

    x = torch.tensor([-1.0, 2.0])
    for pre_dispatch in (False, True):
        assert make_fx(relu, pre_dispatch=pre_dispatch)(torch.ones(2))(x).tolist() == [0, 2]
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        assert torch.jit.script(relu)(x).tolist() == [0, 2]


def test_python_handlers_see_the_call():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)

    class WithFunction(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)

    class WithDispatch(Marked):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            seen.append(function)

    x, out, relu = torch.ones(2), torch.zeros(2), torch.ops.infini.relu.default
    with Mode():
        relu(x, out)
    for kind in (WithFunction, WithDispatch):
        relu(torch.Tensor._make_subclass(kind, x), out)
    assert (seen, out.tolist()) == ([relu] * 3, [0, 0])


def test_a_kernel_that_another_library_registers_runs():
    x, out = torch.ones(2), torch.zeros(2)
    torch.ops.infini.relu(x, out)
    with torch.library._scoped_library("infini", "IMPL") as library:
        library.impl("relu", lambda input, out: (out.fill_(7), None)[1], "CPU")
        torch.ops.infini.relu(x, out)
        assert out.tolist() == [7, 7]
    torch.ops.infini.relu(x, out)
    assert out.tolist() == [1, 1]


def test_the_dispatcher_serves_tensors_that_a_direct_call_refuses():
    x, out = torch.tensor([1.0, 2.0]), torch.zeros(2)
    torch.ops.infini.add(x, torch._neg_view(x), 3, out)
    assert (out.tolist(), out._version) == ([-2, -4], 1)
    meta = torch.empty(2, device="meta")
    torch.ops.infini.add(meta, meta, meta)
    assert meta._version == 1


def test_the_dispatcher_converts_or_refuses_other_arguments(adds):
    x, out = torch.ones(2), torch.zeros(2)
    torch.ops.infini.softmax(x, torch.tensor(0), None, out)
    assert out.tolist() == [0.5, 0.5]
    for wrong in [(x, x), (x, x.numpy(), out), (x, x, "3", out), (x,) * 40]:
        with pytest.raises(RuntimeError, match="failed to match any schema"):
            torch.ops.infini.add(*wrong)
    for keyword in ("input", "stream"):
        with pytest.raises(RuntimeError, match="failed to match any schema"):
            torch.ops.infini.add(x, x, out, **{keyword: None})
    with pytest.raises(UnicodeError):
        torch.ops.infini.add(x, x, **{"\ud800": out})
    assert not adds


def test_a_call_that_may_have_written_is_not_repeated(monkeypatch):
    calls = spy_on(monkeypatch, "embedding", ops.embedding)
    out = torch.empty(2, 3)
    with pytest.raises(ops.BadIndexError):
        torch.ops.infini.embedding(torch.ones(4, 3), torch.tensor([0, 4]), out)
    assert (routes(calls), out._version) == (["shortcut"], 1)


@pytest.mark.cuda
def test_the_shortcut_runs_on_the_current_stream(adds):
    x, stream = torch.zeros(2, device="cuda"), torch.cuda.Stream()
    torch.ops.infini.add(x, x, x)  # Loading a kernel may wait for every stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        x.fill_(0)
        torch.cuda._sleep(10**7)
        x.fill_(1)
        torch.ops.infini.add(x, x, x)
        assert (routes(adds), x.tolist()) == (["shortcut"] * 2, [2, 2])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_compiled_graph_takes_the_shortcut(mode, adds, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: F.add(x, x, alpha=3), fullgraph=True)
    with mode():
        for _ in range(2):  # PyTorch may watch the first run.
            assert compiled(torch.ones(2, device=device)).tolist() == [4, 4]
    assert routes(adds)[-1] == "shortcut"
