"""What holds for any call into the backend, on a few operators."""

import concurrent.futures

import numpy as np
import pytest
import torch

from infini import ops


@pytest.mark.smoke
def test_the_backend_is_built_and_loads():
    ops.abs(torch.ones(1), torch.ones(1))  # Otherwise the tables quietly leave its slots out.


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("operator", "slots"),
    [
        ("Abs", [8]),
        ("InternalSoftmax", [8]),
        ("SpecialErf", [8]),
        ("Conv2d", [0, 8]),
        ("Add", [0, 1, 8]),
        ("Gemm", [0, 2]),
        ("Cat", [0, 8]),
        ("Linear", [0, 8]),
        ("Matmul", [0, 8]),
        ("RotaryEmbedding", [0, 1]),
        ("ReshapeAndCache", [0, 1]),
        ("ScaledDotProductAttention", [0, 1]),
        ("FlashAttnVarlenFunc", [0, 8]),
        ("SiluAndMul", [0]),
        ("TopkSoftmax", [0]),
        ("AwqMarlinRepack", []),
    ],
)
def test_slots(device, operator, slots):
    assert getattr(ops, operator).active_implementation_indices(device) == slots


def test_a_wrong_out_is_an_error_and_keeps_its_memory(device):
    memory = torch.full([8], 9.0, device=device)
    with pytest.raises(ops.ArgumentError, match=r"abs: out must have shape \[3\], got \[6\]"):
        ops.abs(torch.ones(3, device=device), memory[:6])
    assert memory.tolist() == [9] * 8


def test_an_output_that_aten_uses_as_scratch(device):
    memory = torch.full([8], 9.0, device=device)
    x = torch.tensor([0.0, 1, 2, 5], device=device)
    for _ in range(2):  # The second call knows what the first found out.
        ops.huber_loss(x, torch.zeros_like(x), 1, 1.0, memory[0])
        assert memory.tolist() == [(0.5 + 1.5 + 4.5) / 4] + [9] * 7


def test_channels_last_input_with_a_contiguous_out(device):
    x = torch.rand(2, 3, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    out = torch.empty(2, 3, 2, 2, device=device)
    ops.adaptive_avg_pool2d(x, [2, 2], out)
    torch.testing.assert_close(out, torch.nn.functional.adaptive_avg_pool2d(x, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.mm(x, x, x.clone()), ops.ArgumentError, r"mm: .*\(2x3 and 2x3\)"),
        (lambda x: ops.cumsum(x, 5, x.clone()), ops.BadIndexError, "cumsum: .*but got 5"),
        (lambda x: ops.bitwise_not(x, x.clone()), ops.Error, "bitwise_not: .*Float"),
        (lambda x: ops.mm(x[:, :2], x[:, :2], x[:, :2]), ops.ArgumentError, "must not overlap"),
        (lambda x: ops.multiply(x, 2, x.long()), ops.ArgumentTypeError, "float32, got int64"),
        (lambda x: ops.abs(x), ops.ArgumentTypeError, "abs: missing argument"),
        (lambda x: ops.abs(x, x, implementation_index=0), ops.UnsupportedError, "slot 0"),
    ],
)
def test_errors_arrive_as_ours(device, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(torch.ones(2, 3, device=device))
    assert "frame #" not in str(caught.value)


def test_a_batch_norm_in_inference_needs_its_statistics(device):
    x = torch.ones(2, 3, device=device)
    rest = False, 0.1, 1e-5, x.clone(), x.new_empty(0), x.new_empty(0)
    with pytest.raises(ops.ArgumentError, match="running_var must be given"):
        ops.native_batch_norm(x, None, None, x[0].clone(), None, *rest)
    with pytest.raises(ops.ArgumentError, match="running_mean must be given"):
        ops.internal_native_batch_norm_legit(x, None, None, *rest)


@pytest.mark.parametrize("layout", ["rows", "interleaved"])
def test_a_long_list_of_outputs_is_checked_for_overlap(device, layout):
    source = torch.rand(100, 4, device=device)
    memory = source.new_zeros(100, 4) if layout == "rows" else source.new_zeros(4, 100).T
    order = torch.randperm(100).tolist()
    rows = [memory[i] for i in order]
    for intruder, other in ((rows[70], "out"), (source[50], "input")):
        with pytest.raises(ops.ArgumentError, match=rf"out \[4\] must not overlap {other}"):
            ops.unbind_copy(source, 0, [*rows[:3], intruder, *rows[4:]])
    assert not memory.any()
    ops.unbind_copy(source, 0, rows)
    assert torch.equal(memory[order], source)


def test_reversed_views():
    x = np.array([[-1, 2, -3], [4, -5, 6]], np.float32)
    out = np.zeros((2, 3), np.float32)
    ops.cumsum(x[:, ::-1], 1, out[::-1])
    assert out.tolist() == [[6, 1, 5], [-3, -1, -2]]
    ops.sub(x[::-1, ::-1], out)
    assert x.tolist() == [[1, 3, 0], [-1, -6, 0]]


@pytest.mark.parametrize("number", [2**53 + 1, -(2**63), 2**64 - 1])
def test_integers_stay_exact(number):
    out = np.zeros(2, np.int64 if number < 2**63 else np.uint64)
    ops.full([2], number, out)
    assert out.tolist() == [number] * 2


def test_defaults_and_keywords(device):
    x = torch.tensor([[3.0, 1], [0, 2]], device=device)
    values, indices = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    ops.sort(x, values, indices)
    assert values.tolist() == [[1, 3], [0, 2]]
    ops.sort(x, 0, values, indices)
    assert values.tolist() == [[0, 1], [3, 2]]
    ops.sort(input=x, descending=True, values=values, indices=indices)
    assert values.tolist() == [[3, 1], [2, 0]]


def test_a_class_checks_without_running(device):
    x, out = -torch.ones(3, device=device), torch.zeros(3, device=device)
    op = ops.Abs(x, out)
    assert out.tolist() == [0, 0, 0]
    op(2 * x, out)
    assert out.tolist() == [2, 2, 2]
    with pytest.raises(ops.ArgumentError, match=r"out must have shape \[3\], got \[2\]"):
        ops.Abs(x, out[:2])


def test_autocast_and_autograd_stay_out(device):
    x = torch.full([2, 2], 1 + 2**-10, device=device, requires_grad=True)
    out = torch.empty(1, 1, 1, device=device)
    with torch.autocast(device, torch.bfloat16):
        ops.conv1d(x[None], torch.ones(1, 2, 2, device=device), out, implementation_index=8)
        assert torch.is_autocast_enabled(device)
    assert out.item() == 4 + 2**-8
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()


def test_threads(device):
    def work(n):
        out = torch.empty(n, device=device)
        for _ in range(50):
            ops.arange(n, out)
            ops.neg(out, out)
        return out.sum().item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [2, 3, 4, 5])) == [-1, -3, -6, -10]
