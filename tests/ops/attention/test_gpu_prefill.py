"""What only NVIDIA's prefill kernels can get wrong: their pipelines, tile order and shortcuts."""

import math

import pytest
import torch

from infini import ops
from infini.ops import _core
from infini.ops._records.attention.reference import Expected, attend
from tests.ops.attention.test_flash_attn_varlen_func import arguments_of
from tests.ops.attention.test_scaled_dot_product_attention import run_and_check, shapes_of
from tests.support import cases
from tests.support.attention import Problem
from tests.support.sanitizer import repeats
from tests.support.target import Target

pytestmark = pytest.mark.cuda

BF16, FP16 = torch.bfloat16, torch.float16
KERNELS = {"sm80": "sm80/MmaPrefillAttention", "sm90": "sm90/HopperPrefillAttention"}
PLAIN, SCORED, MMA = KERNELS["sm90"], "sm90/HopperScoredPrefillAttention", KERNELS["sm80"]
FLOAT8 = "sm90/HopperFloat8PrefillAttention"
DIMS = [64, 128, 256]
BATCH = Problem(((150, 150), (70, 333)), causal=True, dim=128)


def pytest_generate_tests(metafunc):
    has_levels = torch.cuda.is_available() and "cuda" in (metafunc.config.option.device or ["cuda"])
    levels = [level for level in _core.levels("cuda", 0) if level in KERNELS] if has_levels else []
    metafunc.parametrize("gpu", levels, indirect=True)


@pytest.fixture
def gpu(request):
    _core.force_level("cuda", request.param)
    yield Target("cuda", request.param, 0)
    _core.force_level("cuda", None)


def varlen(gpu, problem):
    arguments = arguments_of(gpu, problem) | problem.options(gpu)
    return arguments, gpu.run(ops.flash_attn_varlen_func, **arguments)


@cases(
    "change, on_hopper",
    [
        *(({"dim": dim}, PLAIN) for dim in (*DIMS, 8, 96, 192)),
        ({"dim": 192, "value_dim": 128, "dtype": BF16}, PLAIN),
        ({"dim": 160, "value_dim": 72, "page": 16}, PLAIN),
        ({"page": 8}, PLAIN),
        ({"page": 48, "heads": (3, 3)}, PLAIN),
        ({"window": (40, 0), "layout": "padded"}, PLAIN),
        ({"page": 12}, MMA),
        *(({"softcap": 2.0, "dim": dim}, SCORED) for dim in DIMS),
        ({"softcap": 2.0, "dim": 192, "value_dim": 128, "dtype": BF16}, SCORED),
        ({"alibi": "head"}, SCORED),
        ({"alibi": "sequence", "softcap": 3.0, "page": 16, "dim": 64}, SCORED),
        ({"scale": -0.2}, SCORED),
        ({"softcap": 2.0, "page": 12}, MMA),
        ({"fp8": torch.float8_e4m3fn, "page": 16}, FLOAT8),
        ({"fp8": torch.float8_e5m2, "dim": 72}, MMA),
    ],
)
def test_which_kernel_runs(gpu, change, on_hopper):
    problem = BATCH.but(**change)
    arguments, kernels = varlen(gpu, problem)
    assert kernels == [on_hopper if gpu.level == "sm90" else MMA]
    Expected.join(problem.expected, torch.cat).check(arguments["out"])


@cases("dim", DIMS)
@cases(
    "options",
    [
        {},
        {"heads": (12, 12)},
        {"page": 16},
        {"softcap": 3.0, "alibi": "sequence", "sink_dtype": BF16},
        {"fp8": torch.float8_e4m3fn, "page": 16},
    ],
)
def test_many_short_tiles_give_the_same_bits_every_time(gpu, dim, options):
    """With tiles of a block or two, every buffer is refilled the moment it is released."""
    problem = Problem(((70, 131), (40, 0), (33, 20)) * 12, BF16, (14, 2), dim, causal=True)
    problem = problem.but(**options)
    arguments, _ = varlen(gpu, problem)
    out, graph = arguments["out"], torch.cuda.CUDAGraph()
    Expected.join(problem.expected, torch.cat).check(out)
    first = out.clone()
    with torch.cuda.graph(graph):
        ops.flash_attn_varlen_func(**arguments)
    for _ in range(repeats(30)):
        out.fill_(math.nan)
        graph.replay()
        assert torch.equal(out, first)


def test_a_graph_keeps_a_hidden_nan_out_at_every_replay(gpu):
    q, k, v = torch.randn(3, 40, 8, 130, 64, dtype=FP16, device="cuda")
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.scaled_dot_product_attention(q, k, v, None, 0.0, True, None, False, out)
    for value in (math.nan, math.nan, 1.0, math.nan):
        v[7, 3, 100] = value
        graph.replay()
        expected = torch.zeros_like(out, dtype=torch.bool)
        expected[7, 3, 100:] = math.isnan(value)
        assert torch.equal(out.isnan(), expected)


def test_heads_that_take_turns_in_the_cache_are_all_served(gpu):
    """The hint makes two KV heads' keys fill the L2, so five go in three sections."""
    problem = Problem(((200, 200), (90, 300)), heads=(10, 5), causal=True)
    arguments = arguments_of(gpu, problem) | problem.options(gpu) | {"max_seqlen_k": 30000}
    gpu.run(ops.flash_attn_varlen_func, **arguments)
    Expected.join(problem.expected, torch.cat).check(arguments["out"])


def sdpa(gpu, q, k, v, scale=None):
    out = gpu.output(q.shape, q.dtype)
    inputs = map(gpu.input, (q, k, v))
    gpu.run(ops.scaled_dot_product_attention, *inputs, None, 0.0, False, scale, False, out)
    return out


@cases("dim", DIMS)
@cases("first, last", [(0, 4), (0, 60), (60, 0), (-90, -30), (-20, 20), (700, 760), (-4e8, 4e8)])
def test_scores_that_drift_along_the_keys(gpu, dim, first, last):
    """The reference score moves late, early, at every block or never, and is huge or negative."""
    unit = 2.0 ** max(0, math.frexp(last)[1] - 12)
    q, k = torch.zeros(40, dim), torch.zeros(700, dim)
    q[:, 0], k[:, 0] = 2.0 ** -(torch.arange(40) % 3), torch.linspace(first, last, 700) / unit
    q, k, v = q.half(), k.half(), torch.randn(700, dim).half()
    attend(q, k, v, scale=unit).check(sdpa(gpu, q, k, v, unit))


@cases("dim", DIMS)
def test_a_row_does_not_depend_on_its_neighbours(gpu, dim):
    q, k, v = (torch.randn(tokens, dim).half() for tokens in (48, 900, 900))
    before = sdpa(gpu, q, k, v)
    q[1::3] *= 30
    q[2::3] = math.nan
    assert torch.equal(sdpa(gpu, q, k, v)[::3], before[::3])


@cases("dim", DIMS)
@cases("mask_dtype", [torch.bool, FP16, torch.float32])
def test_masks_with_uniform_blocks(gpu, dim, mask_dtype):
    mask = torch.ones(2, 1, 100, 270, dtype=torch.bool).tril(150)
    mask[1, ..., :70] = False
    # Blocks that are uniform but for one corner.
    mask[0, 0, 31, 63] = mask[0, 0, 64, 0] = False
    mask[0, 0, 0, 269] = mask[1, 0, 99, 47] = True
    if mask_dtype != torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(mask_dtype)
    run_and_check(gpu, shapes_of(100, 270, dim, (2, 1)), FP16, mask)


@cases("mask_dtype", [torch.bool, FP16])
@cases("keys", [700, 2500])
@cases("shape", ["band", "padding", "gap"])
def test_masks_that_hide_whole_blocks(gpu, shape, keys, mask_dtype):
    """Hopper trims each tile to the keys that its rows see, and may then split them."""
    key, query = torch.arange(keys), torch.arange(200)[:, None]
    mask = {
        "band": ((key - 3 * query - 130).abs() < 150) & (query < 130),
        "padding": (key >= 129) & (key < torch.tensor([0, keys - 200]).view(2, 1, 1, 1)),
        "gap": (key < 256) | (key > 400 + query),
    }[shape]
    if mask_dtype != torch.bool:
        mask = torch.where(mask, torch.where(key == 300, 2.0, 0.0), -math.inf).to(mask_dtype)
    run_and_check(gpu, shapes_of(200, keys, 128), FP16, mask)


@cases("dim", DIMS)
def test_a_bad_page_clears_its_sequence_and_spares_the_other(gpu, dim):
    problem = Problem(((100, 900), (100, 200)), dim=dim, page=16)
    arguments = arguments_of(gpu, problem)
    arguments["block_table"][0, 37] = 10**6
    gpu.reports_bad_index("block_table.*1000000", ops.flash_attn_varlen_func, **arguments)
    assert not arguments["out"][:100].any()
    problem.expected[1].check(arguments["out"][100:])
