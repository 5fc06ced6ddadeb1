"""`torch.ops.infini`: registration, mutation, compilation, graphs and gradients."""

import re
import warnings

import pytest
import torch

import infini.ops.torch  # noqa: F401
from infini import ops
from infini.ops import _declarations
from infini.ops import functional as F

NATIVE = _declarations.native()
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", sorted(NATIVE))
def test_every_schema_is_registered_with_its_mutations(name):
    packet = getattr(torch.ops.infini, name)
    registered = [
        [(a.name, a.is_write) for a in getattr(packet, overload)._schema.arguments]
        for overload in packet.overloads()
    ]
    for schema in NATIVE[name].schemas:
        assert [(p.name, p.is_mutable) for p in schema.parameters] in registered


def test_defaults_before_the_output_may_be_left_out():
    x, out = torch.tensor([1.0, 2.0]), torch.empty(2)
    torch.ops.infini.add(x, x, out)
    assert out.tolist() == [2, 4]
    torch.ops.infini.add(x, x, 3, out)
    assert out.tolist() == [4, 8]


@pytest.mark.parametrize("name", sorted(NATIVE))
def test_choosing_an_overload_never_reads_a_tensor(name, monkeypatch):
    """That would synchronize a GPU, and break a graph's capture."""
    reads = []
    for method in ("__repr__", "__index__", "__int__", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, method, lambda self, method=method: reads.append(method))
    tensor = torch.empty(1, device="meta")
    samples = {
        "Tensor": tensor,
        "List[Tensor]": [tensor],
        "List[int]": [1],
        "List[float]": [1.0],
        "str": "",
        "bool": True,
    }
    packet = getattr(torch.ops.infini, name)
    for overload in packet.overloads():
        kinds = [str(argument.type) for argument in getattr(packet, overload)._schema.arguments]
        packet(*[samples.get(re.sub(r"Optional\[(.*)\]", r"\1", kind), 1) for kind in kinds])
    assert not reads


def test_errors_keep_their_type():
    with pytest.raises(ops.ArgumentError, match=r"rms_norm: weight.*\[3\]"):
        torch.ops.infini.rms_norm(torch.ones(2), torch.ones(3), torch.ones(2))


def test_only_a_deprecated_operator_warns():
    x = torch.ones(2)
    with warnings.catch_warnings(action="error"):
        torch.ops.infini.relu(x, x)
    with pytest.deprecated_call():
        torch.ops.infini.swiglu(x, x, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_mutation_of_two_views_of_one_tensor(backend, device):
    def step(both):
        torch.ops.infini.fused_add_rms_norm(both[0], both[1], None, 1e-6)
        return both + 1

    both = torch.tensor([[1.0, 1], [2, 3]], device=device)
    result = torch.compile(step, fullgraph=True, backend=backend)(both)
    expected = torch.tensor([[0.84853, 1.13137], [3, 4]], device=device)
    torch.testing.assert_close((both, result), (expected, expected + 1), atol=1e-4, rtol=0)


def block(x, norm, gate_up, down):
    hidden = F.linear(F.silu_and_mul(F.linear(F.rms_norm(x, norm), gate_up)), down)
    return F.silu(F.add(x, hidden), inplace=True)


def block_weights(device):
    return [torch.randn(shape, device=device) / 8 for shape in [(64,), (256, 64), (64, 128)]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_compilation_serves_every_length(backend, device):
    weights = block_weights(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in [(3, "default"), (17, "fail_on_recompile")]:
        x = torch.randn(tokens, 64, device=device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x, *weights), block(x, *weights))


@pytest.mark.cuda
def test_cuda_graph():
    x, norm, out = torch.zeros(3, 64).cuda(), torch.randn(64).cuda(), torch.zeros(3, 64).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ops.infini.rms_norm(x, norm, out)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (64,), norm, 1e-6))


@pytest.mark.cuda
@pytest.mark.slow
def test_compiled_into_cuda_graphs():
    weights = block_weights("cuda")
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(3, 64, device="cuda")
        assert torch.equal(compiled(x, *weights), block(x, *weights))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_gradient_is_an_error_also_beside_a_differentiable_path(backend):
    def loss(x):
        out = torch.empty_like(x)
        torch.ops.infini.silu(x, out)
        return (out + x).sum()

    function = torch.compile(loss, fullgraph=True, backend=backend) if backend else loss
    with pytest.raises(RuntimeError, match=r"silu has no gradient.*inference"):
        function(torch.ones(3, requires_grad=True)).backward()
    with torch.no_grad():
        assert function(torch.zeros(3, requires_grad=True)) == 0


def test_overwriting_a_tensor_that_autograd_saved_is_noticed():
    saved = torch.ones(3)
    loss = (saved * torch.ones(3, requires_grad=True)).sum()
    torch.ops.infini.fill(saved, 2, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
