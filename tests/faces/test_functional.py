"""`functional` has the signatures and results of what it mirrors, in every array library.

`test_from_records.py` calls every function. The cases here add positions, options and shapes.
"""

import copy
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as T
from torch.utils._pytree import tree_leaves, tree_map_only

from infini.ops import functional as F
from tests.faces.tracing import assert_traces_with_unknown_sizes

_GENERATOR = torch.Generator().manual_seed(0)


def rand(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def int8(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8, generator=_GENERATOR)


@dataclass
class Case:
    """`F.<name>(*args, **kwargs)` returns what `reference` does with the same arguments."""

    name: str
    reference: object
    args: tuple
    kwargs: dict = field(default_factory=dict)
    changes_inputs: bool = False

    def arguments(self, convert):
        return tree_map_only(torch.Tensor, convert, copy.deepcopy((self.args, self.kwargs)))

    def call(self, function, convert=lambda tensor: tensor):
        """The results, then the arguments as the call left them."""
        args, kwargs = self.arguments(convert)
        results = function(*args, **kwargs)
        return [leaf for leaf in tree_leaves((results, args)) if hasattr(leaf, "shape")]


def fused_add_rms_norm(x, residual, weight, eps):
    return x.copy_(T.rms_norm(residual.add_(x), weight.shape, weight, eps)), residual


def rotate_quarter_turn(positions, query, key, *_):
    for x in (query, key):
        x.copy_(torch.cat([-x[..., 2:], x[..., :2]], dim=-1))
    return query, key


def write_flash(key, value, key_cache, value_cache, slots, *_):
    key_cache[0, slots], value_cache[0, slots] = key, value


def write_split(key, value, key_cache, value_cache, slots, *_):
    key_cache[0, :, :, slots] = key.unflatten(-1, (2, 4)).permute(1, 2, 0, 3)
    value_cache[0, :, :, slots] = value.permute(1, 2, 0)


def attend(q, k, v, causal=False):
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if causal:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return (scores.softmax(-1) @ v).transpose(-3, -2), scores.logsumexp(-1)


def append_and_attend(q, k_cache, v_cache, k, v, cache_seqlens, return_softmax_lse):
    k_cache[:, cache_seqlens:], v_cache[:, cache_seqlens:] = k, v
    return attend(q, k_cache, v_cache)


def routed(scores, topk, scale=1):
    weights, ids = scores.topk(topk)
    sources = torch.arange(ids.numel()).view(topk, -1).T
    return weights * scale, ids.int(), sources.int()


UNIT, OFFSETS = torch.ones(1), ints(0, 5)
UNSCALED = ("auto", UNIT, UNIT)
QUARTER_TURN = torch.tensor([[0.0, 0, 1, 1]])
CASES = [
    Case("add", torch.add, (rand(3, 1), rand(2, 1, 5))),
    Case("add", torch.add, (rand(0, 5), rand(1)), {"alpha": 2}),
    Case("add", torch.add, (ints(1, 2), ints(3, 4)), {"alpha": -3}),
    Case("mul", torch.mul, (rand(), rand(2, 5))),
    Case("relu", T.relu, (rand(5, 3).T,)),
    Case("silu", T.silu, (rand(3, 5),)),
    Case("silu", T.silu, (rand(3, 5),), {"inplace": True}, changes_inputs=True),
    Case("sigmoid", torch.sigmoid, (rand(),)),
    Case("gelu", T.gelu, (rand(9),)),
    Case("gelu", T.gelu, (rand(9),), {"approximate": "tanh"}),
    Case("silu_and_mul", lambda x: T.silu(x[..., :3]) * x[..., 3:], (rand(2, 4, 6),)),
    Case("cast", lambda x, _: x.int(), (9 * rand(7), "int32")),
    Case("cat", torch.cat, ([rand(2, 3), rand(1, 3)],)),
    Case("cat", torch.cat, ([rand(0), rand(2, 3), rand(2, 1)],), {"dim": -1}),
    Case("embedding", T.embedding, (ints(1, 0, 3, 1).view(2, 2), rand(4, 5))),
    Case("embedding", T.embedding, (ints(1, 0), rand(4, 5)), {"padding_idx": 1}),
    Case(
        "embedding", T.embedding, (ints(1, 0), rand(4, 5)), {"max_norm": 0.5}, changes_inputs=True
    ),
    Case("linear", T.linear, (rand(2, 3, 5), rand(4, 5))),
    Case("linear", T.linear, (rand(5), rand(4, 5)), {"bias": rand(4)}),
    Case("linear", T.linear, (rand(2, 5), rand(5))),
    Case("matmul", torch.matmul, (rand(5), rand(5))),
    Case("matmul", torch.matmul, (rand(5), rand(2, 5, 3))),
    Case("matmul", torch.matmul, (rand(2, 3, 5), rand(5))),
    Case("matmul", torch.matmul, (rand(2, 1, 3, 5), rand(4, 5, 6))),
    Case(
        "cutlass_scaled_mm",
        lambda a, b, *_: (a.float() @ b.float() / 2).half(),
        (int8(3, 16), int8(4, 16).T, UNIT / 2, UNIT, "float16"),
    ),
    Case("rms_norm", T.rms_norm, (1e-4 * rand(3, 8), (8,))),
    Case("rms_norm", T.rms_norm, (rand(3, 2, 4), [2, 4]), {"weight": rand(2, 4), "eps": 0.1}),
    Case("rms_norm", lambda x, w: T.rms_norm(x, (8,), w, 1e-6), (1e-3 * rand(3, 8), rand(8))),
    Case(
        "rms_norm",
        lambda x, w, eps, bias: T.rms_norm(x, (8,), w + bias, eps),
        (rand(3, 8), rand(8), 0.1, 1.0),
    ),
    Case("layer_norm", T.layer_norm, (1e-2 * rand(3, 8), (8,))),
    Case("layer_norm", T.layer_norm, (rand(3, 2, 4), [2, 4], rand(2, 4), rand(2, 4), 0.1)),
    Case(
        "rms_norm_gated",
        lambda x, gate: T.rms_norm(x, (8,), eps=1e-6) * T.silu(gate),
        (1e-3 * rand(3, 8), rand(3, 8)),
    ),
    Case(
        "fused_add_rms_norm",
        fused_add_rms_norm,
        (rand(3, 8), rand(3, 8), rand(8), 0.1),
        changes_inputs=True,
    ),
    Case("gemm", lambda a, b: a @ b, (rand(3, 5), rand(2, 5, 4))),
    Case(
        "gemm", lambda a, b, c, *_: 2 * a.T @ b - c, (rand(5, 3), rand(5, 4), rand(4), 2, -1, True)
    ),
    Case("copy", torch.ops.aten.copy, (rand(2, 3), ints(1, 2, 3))),
    Case("fill", torch.fill, (rand(2, 3), 1.5)),
    Case("top_k_top_p_sample", lambda x, k, seed: x.argmax(1).int(), (rand(3, 9), 1), {"seed": 7}),
    Case(
        "top_k_top_p_sample",
        lambda x, *_, **__: x.argmax(1).int(),
        (rand(3, 9), ints(1, 0, 0), torch.tensor([1, 1e-6, 1]), torch.tensor([1.0, 1, 0])),
        {"seed": torch.tensor([1, 2, 3]), "offset": 5},
    ),
    Case("softmax", torch.softmax, (rand(3, 8), 0)),
    Case("softmax", lambda x, dim, _: x.softmax(dim, torch.float), (rand(8).half(), 0, "float32")),
    Case("scaled_softmax", lambda x, scale: (x * scale).softmax(-1), (rand(3, 8), 0.5)),
    Case(
        "causal_softmax",
        lambda x: (x + torch.full((2, 4), -torch.inf).triu(3)).softmax(-1),
        (rand(2, 4),),
    ),
    Case("argmax", torch.argmax, (rand(3, 8),)),
    Case("argmax", torch.argmax, (rand(3, 8),), {"keepdim": True}),
    Case("argmax", torch.argmax, (rand(3, 8, 2), -2)),
    Case("argmax", torch.argmax, (rand(3, 8), 0, True)),
    Case(
        "apply_repetition_penalties",
        lambda x, a, b, p: x.copy_(x.where(~(a | b), torch.where(x > 0, x / p, x * p))),
        (rand(1, 9), rand(1, 9) > 0, rand(1, 9) > 0, 1.5 * UNIT),
        changes_inputs=True,
    ),
    Case("top_k_top_p_sampling_from_logits", lambda x, *_: x.argmax(1).int(), (rand(3, 9), 1, 0.9)),
    Case(
        "top_k_top_p_sampling_from_logits",
        lambda x, k, p, rows: x.argmax(1)[rows].int(),
        (rand(3, 9), ints(9), 1e-6 * UNIT, ints(2, 2, 0, 1)),
    ),
    Case(
        "rotary_embedding",
        rotate_quarter_turn,
        (ints(0, 0), rand(2, 3, 4), rand(2, 1, 4), 4, QUARTER_TURN, True),
        changes_inputs=True,
    ),
    Case(
        "reshape_and_cache_flash",
        write_flash,
        (rand(2, 1, 8), rand(2, 1, 8), rand(1, 4, 1, 8), rand(1, 4, 1, 8), ints(3, 1), *UNSCALED),
        changes_inputs=True,
    ),
    Case(
        "reshape_and_cache",
        write_split,
        (
            rand(2, 1, 8),
            rand(2, 1, 8),
            rand(1, 1, 2, 5, 4),
            rand(1, 1, 8, 5),
            ints(3, 1),
            *UNSCALED,
        ),
        changes_inputs=True,
    ),
    Case(
        "scaled_dot_product_attention",
        T.scaled_dot_product_attention,
        (rand(2, 4, 3, 8), rand(2, 2, 5, 8), rand(2, 2, 5, 6)),
        {"is_causal": True, "enable_gqa": True},
    ),
    Case(
        "scaled_dot_product_attention",
        T.scaled_dot_product_attention,
        (rand(3, 8), rand(5, 8), rand(5, 8), rand(3, 5)),
        {"scale": 0.5},
    ),
    Case(
        "flash_attn_varlen_func",
        lambda q, k, v, *_: attend(q, k, v)[0],
        (rand(5, 2, 8), rand(5, 2, 8), rand(5, 2, 8), OFFSETS, OFFSETS, 5, 5),
    ),
    Case(
        "flash_attn_varlen_func",
        lambda q, k, v, *_, **__: (*attend(q, k, v, causal=True), torch.empty(0)),
        (rand(5, 2, 8), rand(5, 2, 8), rand(5, 2, 8), OFFSETS, OFFSETS, 5, 5),
        {"causal": True, "return_attn_probs": True},
    ),
    Case(
        "flash_attn_with_kvcache",
        lambda q, k, v: attend(q, k, v)[0],
        (rand(2, 1, 3, 8), rand(2, 5, 3, 8), rand(2, 5, 3, 8)),
    ),
    Case(
        "flash_attn_with_kvcache",
        append_and_attend,
        (rand(2, 4, 3, 8), rand(2, 5, 3, 8), rand(2, 5, 3, 8), rand(2, 1, 3, 8), rand(2, 1, 3, 8)),
        {"cache_seqlens": 4, "return_softmax_lse": True},
        changes_inputs=True,
    ),
    Case("topk_softmax", lambda x, k: routed(x.softmax(-1), k), (rand(3, 8), 2)),
    Case(
        "topk_sigmoid",
        lambda x, k, routed_scaling_factor: routed(x.sigmoid(), k, routed_scaling_factor),
        (rand(3, 8), 2),
        {"routed_scaling_factor": 2.5},
    ),
    Case(
        "grouped_topk",
        lambda x, *_: routed(x, 3, 2)[:2],
        (rand(3, 8).abs(), 2, 2, 3, False, 2.0, torch.zeros(8)),
    ),
    Case("moe_sum", lambda x: x.sum(1), (rand(3, 2, 8),)),
    Case(
        "moe_align_block_size",
        lambda *_: (ints(1, 4, 0, 2, 3, 4, 4), ints(0, 2, 2, -1), ints(6)),
        (ints(2, 0, 2, 2).view(2, 2), 2, 3),
    ),
]


def cases(keep=lambda case: True):
    chosen = [pytest.param(c, id=f"{c.name}-{i}") for i, c in enumerate(CASES) if keep(c)]
    return pytest.mark.parametrize("case", chosen)


def assert_agrees(case, actual):
    expected = case.call(case.reference)
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("name", ["relu", "silu", "embedding", "layer_norm"])
def test_signatures_that_pytorch_exposes(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(F, name)) == parameters(getattr(T, name))


@cases()
def test_torch(case, device):
    assert_agrees(case, case.call(getattr(F, case.name), lambda tensor: tensor.to(device)))


@cases()
def test_torch_compile(case):
    torch.compiler.reset()
    compiled = torch.compile(getattr(F, case.name), fullgraph=True, backend="aot_eager")
    assert_agrees(case, case.call(compiled))


def test_torch_compile_while_another_thread_imports(monkeypatch):
    """A trace that reads `sys.modules` walks all of it, and fails if it changes meanwhile."""
    done, names = threading.Event(), [f"imported_{i}" for i in range(20_000)]

    def keep_importing():
        while not done.wait(0.001):
            monkeypatch.setitem(sys.modules, names.pop(), sys)

    torch.compiler.reset()
    compiled = torch.compile(F.add, fullgraph=True, dynamic=True, backend="eager")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_importing)
        try:
            assert compiled(torch.ones(2, 3), torch.ones(3)).tolist() == [[2] * 3] * 2
        finally:
            done.set()


@cases()
def test_sizes_that_depend_on_data(case):
    assert_traces_with_unknown_sizes(getattr(F, case.name), case.args, case.kwargs)


def test_a_branch_on_such_a_size_would_be_noticed():
    with pytest.raises(RuntimeError, match="data-dependent"):
        assert_traces_with_unknown_sizes(lambda x: x if x.shape[0] == 1 else -x, (rand(2),), {})


class Routed(torch.nn.Module):
    def forward(self, x, mask, other_mask):
        rows = x[mask]
        hidden = F.linear_silu_and_mul(F.rms_norm(rows, (2,)), torch.ones(4, 2))
        return F.add(rows, rows), F.mul(rows, x[other_mask]), F.cat([hidden, x, rows])


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_rows_that_a_mask_chose(strict):
    x = torch.tensor([[1.0, 2], [3, 4], [5, 6]])
    none, one, two = torch.tensor([[0, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()
    exported = torch.export.export(Routed(), (x, two.clone(), two.clone()), strict=strict).module()
    assert exported(x, one, one)[0].tolist() == [[6, 8]]
    for masks in [(one, two), (two, one), (two, two), (none, one), (one, none)]:
        torch.testing.assert_close(exported(x, *masks), Routed()(x, *masks))


@cases()
def test_numpy(case):
    results = case.call(getattr(F, case.name), torch.Tensor.numpy)
    assert all(type(result) is np.ndarray for result in results)
    assert_agrees(case, [torch.from_numpy(result) for result in results])


@cases()
@pytest.mark.cuda
def test_cupy(case):
    cupy = pytest.importorskip("cupy")
    results = case.call(getattr(F, case.name), lambda tensor: cupy.from_dlpack(tensor.cuda()))
    assert all(type(result) is cupy.ndarray for result in results)
    assert_agrees(case, [torch.from_numpy(result.get()) for result in results])


@pytest.mark.cuda
def test_cupy_current_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, busy = cupy.zeros(1 << 16, "float32"), cupy.ones(1 << 27, "float32")
        for value in (0, 1):  # The first round compiles CuPy's kernels, which drains the stream.
            for _ in range(50):
                busy += 1
            x.fill(value)
            doubled = F.add(x, x)
        stream.synchronize()
    assert (doubled.get() == 2).all()


# JAX has no column-major arrays, and none that a cache could be appended to.
NOT_FOR_JAX = ("cutlass_scaled_mm", "flash_attn_with_kvcache")


@pytest.fixture
def jax_array(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    place = jax.devices(torch.device(device).type)[0]
    with jax.enable_x64():
        yield lambda values: jax.device_put(np.asarray(values, order="C"), place)


@cases(lambda case: not case.changes_inputs and case.name not in NOT_FOR_JAX)
def test_jax(case, jax_array):
    results = case.call(getattr(F, case.name), jax_array)
    sample = jax_array(np.zeros(1))
    assert all(type(r) is type(sample) and r.device == sample.device for r in results)
    assert_agrees(case, [torch.from_numpy(np.array(result)) for result in results])


def test_jax_bfloat16_is_read_and_never_written(jax_array):
    x = jax_array(np.array([-1, 2], ml_dtypes.bfloat16))
    assert F.relu(x).tolist() == [0, 2]
    with pytest.raises((TypeError, ValueError), match="read-only"):
        F.relu(x, inplace=True)
    assert x.tolist() == [-1, 2]


def test_numpy_number_formats_of_ml_dtypes():
    x = F.cast(np.array([3, 4, 448], np.float32), "float8_e4m3fn")
    assert (x.dtype, x.tolist()) == (ml_dtypes.float8_e4m3fn, [3, 4, 448])
    x = F.cast(x, ml_dtypes.bfloat16)[::-1]
    assert (F.add(x, x).dtype, F.add(x, x).tolist()) == (ml_dtypes.bfloat16, [896, 8, 6])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.relu([1.0]), TypeError, "relu: .*got list"),
        (lambda: F.add(rand(2), 1.0), TypeError, "other"),
        (lambda: F.add(rand(2), rand(3)), ValueError, r"\[2\].*\[3\]|\[3\].*\[2\]"),
        (lambda: F.linear(rand(2, 3), rand(4, 5)), ValueError, r"weight.*\[4, 5\]"),
        (lambda: F.silu_and_mul(rand(2, 5)), ValueError, r"input.*\[2, 5\]"),
        (lambda: F.cast(rand(2), "nn"), TypeError, "dtype.*'nn'"),
        (lambda: F.cast(np.ones(2), "bfloat17"), TypeError, "dtype.*'bfloat17'"),
        (lambda: F.cat([rand(2)], 3), (ValueError, IndexError), "dim.*3"),
        (lambda: F.rms_norm(rand(2, 3), (2,)), ValueError, r"normalized_shape.*got \[2\]"),
        (lambda: F.topk_softmax(rand(2, 3), -1), ValueError, "topk_softmax: topk.*-1"),
        (lambda: F.top_k_top_p_sampling_from_logits(rand(2, 3), 1, 1, [0]), TypeError, "indices"),
        (lambda: F.dequantize(int8(2, 48).byte(), format="q8_0", k=-1), ValueError, "dequantize"),
    ],
)
def test_errors_name_the_callers_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_backward_raises():
    y = F.linear(rand(2, 3), rand(4, 3).requires_grad_())
    with pytest.raises(RuntimeError, match=r"linear.*inference"):
        y.sum().backward()


def test_forward_mode_raises():
    with torch.no_grad(), forward_ad.dual_level():
        assert F.relu(torch.tensor([-1.0, 2])).tolist() == [0, 2]
        with pytest.raises(RuntimeError, match=r"silu.*inference"):
            F.silu(forward_ad.make_dual(rand(3), rand(3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["fx", "jit"])
def test_a_tracer_sees_the_call(trace):
    traced, x = trace(lambda x: F.silu(x) + 1, rand(5)), rand(5)
    torch.testing.assert_close(traced(x), T.silu(x) + 1)


def test_sampling_takes_numbers_and_arrays_alike():
    logits = rand(40, 50)
    tokens = F.top_k_top_p_sample(logits, 20, 0.9, seed=3, offset=4)
    arrays = {"seed": torch.tensor([3]), "offset": torch.tensor([4])}
    assert torch.equal(F.top_k_top_p_sample(logits, ints(20), 0.9 * UNIT, **arrays), tokens)
    assert torch.equal(F.top_k_top_p_sample(2 * logits, 20, 0.9, 2, seed=3, offset=4), tokens)
    assert not torch.equal(F.top_k_top_p_sample(logits, 20, 0.9, seed=3, offset=5), tokens)


def test_sampling_takes_a_seed_of_64_bits_in_either_form():
    logits, seed = rand(40, 50), 2**63 + 5
    tokens = F.top_k_top_p_sample(logits, seed=seed)
    assert torch.equal(F.top_k_top_p_sample(logits, temperature=1, seed=seed), tokens)


def test_any_k_beyond_the_vocabulary_keeps_all():
    logits = rand(2, 50)
    assert torch.equal(F.sampling_probs(logits, k=2**63 - 1), F.sampling_probs(logits))


def test_numpy_scalars_as_sampling_filters():
    logits = np.float32([[0, 3, 1]])
    assert F.top_k_top_p_sampling_from_logits(logits, np.int64(1), np.float32(0.5)).tolist() == [1]


def test_changing_a_tensor_that_autograd_saved_is_noticed():
    saved = rand(3)
    y = (saved * rand(3).requires_grad_()).sum()
    F.relu(saved, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("lengths", [None, 3, torch.tensor([3])])
def test_caches_that_get_nothing_stay_out_of_autograd(lengths):
    q, k, v = torch.randn(1, 1, 1, 8, requires_grad=True), *torch.randn(2, 1, 4, 1, 8)
    out = F.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    assert (out.requires_grad, k.requires_grad, k._version) == (True, False, 0)


def test_max_norm_changes_the_table_as_in_torch():
    ids, table = torch.tensor([0]), torch.full((2, 4), 3.0)
    loss = (torch.ones(4, requires_grad=True) * table).sum()
    F.embedding(ids, table, max_norm=1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    ours, theirs = (torch.nn.Parameter(torch.full((2, 4), 3.0)) for _ in range(2))
    out = F.embedding(ids, ours, max_norm=1.0)
    expected = T.embedding(ids, theirs, max_norm=1.0)
    torch.testing.assert_close((out, ours), (expected, theirs))
    assert out.requires_grad


def test_the_options_of_moe_align_block_size():
    ids, expert_map = torch.tensor([[0, 1, 2]]), torch.tensor([1, -1, 0])
    positions, experts, _ = F.moe_align_block_size(ids, 4, 3, expert_map)
    assert (positions[::4].tolist(), experts.tolist()) == ([2, 0, 3], [0, 1, -1])
    positions, experts, _ = F.moe_align_block_size(ids, 4, 3, expert_map, False, False)
    assert (positions[::4].tolist(), experts.tolist()) == ([0, 1, 2], [1, -1, 0])
    assert len(F.moe_align_block_size(ids[:, :2], 4, 3, pad_sorted_ids=True)[0]) == 12
