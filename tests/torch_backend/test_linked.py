"""Slot 16: what reaches a provider, and what comes back from it."""

import pytest
import torch

from infini import ops
from tests.torch_backend import providers
from tests.torch_backend.providers import VLLM, provider

LINKED = {"implementation_index": 16}


def ints(*shape, device, fill=7):
    return torch.full(shape, fill, dtype=torch.int32, device=device)


def test_a_slot_is_active_while_its_provider_is_loaded(device):
    def active():
        operators = (ops.FlashAttnVarlenFunc, ops.FlashAttnWithKvcache)
        return [16 in op.active_implementation_indices(device) for op in operators]

    assert active() == [False, False]
    with providers.flash_attn(device, []):
        assert active() == [True, True]
    assert active() == [False, False]


def test_a_gpu_provider_is_not_active_on_the_cpu():
    with (
        provider(VLLM["moe_sum"], "cuda", print),
        provider(VLLM["awq_marlin_repack"], "cuda", print),
    ):
        assert ops.MoeSum.active_implementation_indices("cpu") == [0]
        assert ops.AwqMarlinRepack.active_implementation_indices("cpu") == []


def test_without_its_provider_a_call_is_unsupported(device):
    with pytest.raises(ops.UnsupportedError, match=r"awq_marlin_repack: .*vLLM"):
        ops.awq_marlin_repack(ints(16, 8, device=device), 16, 64, 4, ints(1, 128, device=device))


def test_flash_varlen(device):
    q, k, v = torch.randn(3, 5, 2, 17, dtype=torch.float16, device=device)[..., 1:]
    offsets = torch.tensor([0, 5], device=device)

    def run(slot):
        out, lse = torch.empty_like(q), torch.empty(2, 5, device=device)
        options = (0.0, -0.5, True, [9, -1], 0.0, False, True)
        arguments = (q, k, v, offsets, offsets, None, None, 5, 5, *options, out, lse, None)
        ops.flash_attn_varlen_func(*arguments, implementation_index=slot)
        return out, lse

    calls = []
    with providers.flash_attn(device, calls):
        torch.testing.assert_close(run(16), run(0), atol=4e-3, rtol=2e-3)
    (a,) = calls
    assert (a.cu_seqlens_q.dtype, a.k.data_ptr() % 16, a.softmax_scale) == (torch.int32, 0, 0.5)
    assert (a.window_size_left, a.window_size_right, a.dropout_p) == (9, -1, 0)


def test_flash_kvcache(device):
    q, k, v = torch.randn(3, 1, 2, 2, 16, dtype=torch.bfloat16, device=device)
    caches = torch.randn(2, 1, 6, 2, 16, dtype=torch.bfloat16, device=device)

    def run(slot):
        changed, out = caches.clone(), torch.empty_like(q)
        options = {"cache_seqlens": 4, "causal": True, "num_splits": 3, "out": out}
        ops.flash_attn_with_kvcache(q, *changed, k, v, **options, implementation_index=slot)
        return changed, out

    calls = []
    with providers.flash_attn(device, calls):
        torch.testing.assert_close(run(16), run(0), atol=2e-2, rtol=2e-2)
    (a,) = calls
    assert (a.cache_seqlens.tolist(), a.num_splits, a.window_size) == ([4], 3, [-1, -1])


def test_flash_declines_what_the_package_cannot_do(device):
    q = torch.randn(5, 2, 16, device=device)
    offsets = torch.tensor([0, 5], device=device)
    with providers.flash_attn(device, []), pytest.raises(ops.UnsupportedError, match="slot 16"):
        ops.flash_attn_varlen_func(q, q, q, offsets, offsets, 5, 5, q.clone(), **LINKED)


def test_flash_declines_options_that_the_package_lacks(device):
    q = torch.randn(5, 2, 16, dtype=torch.float16, device=device)
    offsets, sinks = torch.tensor([0, 5], device=device), torch.zeros(2, device=device)
    varlen = ops.flash_attn_varlen_func, (q, q, q, offsets, offsets, None, None, 5, 5), q.clone()
    kvcache = ops.flash_attn_with_kvcache, (q[None], q[None].clone(), q[None].clone()), q[None] * 0
    for (operator, arguments, out), options in [
        (varlen, {"sinks": sinks}),
        (varlen, {"seqused_k": offsets[1:]}),
        (kvcache, {"sinks": sinks}),
    ]:
        with providers.flash_attn(device, []), pytest.raises(ops.UnsupportedError, match="slot 16"):
            operator(*arguments, out=out, **options, **LINKED)


def forward_to_native(name):
    """A provider that passes vLLM's arguments to our own kernel."""

    def grouped(a):
        values = torch.empty(len(a.scores), a.topk, device=a.scores.device)
        indices = torch.empty_like(values, dtype=torch.int32)
        options = (a.n_group, a.topk_group, a.topk, a.renormalize, a.routed_scaling_factor)
        ops.grouped_topk(a.scores, a.bias, *options, a.scoring_func, values, indices)
        return values, indices

    def routing(a, *options):
        outputs = (a.topk_weights, a.topk_indices, a.token_expert_indices)
        assert all(t.is_contiguous() for t in (a.gating_output, *outputs))
        getattr(ops, name)(a.gating_output, a.bias, a.is_padding, a.renormalize, *options, *outputs)

    def align(a):
        outputs = (a.sorted_token_ids, a.experts_ids, a.num_tokens_post_pad)
        ops.moe_align_block_size(
            a.topk_ids, a.maybe_expert_map, a.num_experts, a.block_size, *outputs
        )

    return {
        "topk_softmax": routing,
        "topk_sigmoid": lambda a: routing(a, a.routed_scaling_factor),
        "grouped_topk": grouped,
        "moe_sum": lambda a: ops.moe_sum(a.input, a.topk_ids, a.expert_map, a.output),
        "moe_align_block_size": align,
    }[name]


def expert_call(name, device):
    """The inputs, and outputs of which the first is strided."""
    scores, bias = torch.randn(8, 3, device=device).T, torch.randn(8, device=device)
    padding = torch.tensor([False, True, False], device=device)
    ids = torch.tensor([[0, 2], [1, 2], [3, 0]], dtype=torch.int32, device=device)
    mapping = torch.tensor([1, -1, 0, 2], dtype=torch.int32, device=device)
    chosen = [torch.zeros(2, 3, device=device).T, *ints(2, 3, 2, device=device)]
    aligned = [ints(size, 2, device=device)[:, 0] for size in (18, 5, 1)]
    return {
        "topk_softmax": ([scores, bias, padding, True], chosen),
        "topk_sigmoid": ([scores, bias, padding, False, 2.5], chosen),
        "grouped_topk": ([scores, bias, 4, 3, 2, True, 2.5, 1], chosen[:2]),
        "moe_sum": ([torch.randn(3, 2, 2, device=device), ids, mapping], chosen[:1]),
        "moe_align_block_size": ([ids, mapping, 4, 4], aligned),
    }[name]


@pytest.mark.parametrize(
    "schema",
    [*list(VLLM.values())[:5], providers.LATER_MOE_ALIGN],
    ids=lambda s: s[8 : s.index("(")],
)
def test_experts(device, schema):
    name = schema[schema.index("::") + 2 : schema.index("(")]
    inputs, outputs = expert_call(name, device)
    expected = [torch.empty_like(t) for t in outputs]
    getattr(ops, name)(*inputs, *expected)
    with provider(schema, device, forward_to_native(name)):
        getattr(ops, name)(*inputs, *outputs, **LINKED)
    torch.testing.assert_close(outputs, expected)


def vllm_only_call(name, device):
    """Our arguments in order, and the names of the outputs as we and vLLM know them."""

    def tensors(*names):
        return {n: ints(2, 4, 3, device=device, fill=fill) for fill, n in enumerate(names)}

    def numbers(*names):
        return {n: 32 + 16 * i for i, n in enumerate(names)}

    if name == "get_cutlass_moe_mm_data":
        shapes = {"expert_offsets": [5], "problem_sizes1": [4, 3], "problem_sizes2": [4, 3]}
        shapes |= {"input_permutation": [6], "output_permutation": [6], "blockscale_offsets": [5]}
        given = {"topk_ids": ints(3, 2, device=device), "num_experts": 4, **numbers("n", "k")}
        given |= {"is_gated": False} | {n: ints(*s, device=device) for n, s in shapes.items()}
        return given, {n: n for n in shapes}
    if name == "moe_wna16_gemm":
        given = {"input": ints(3, 8, device=device)} | tensors(
            "b_qweight", "b_scales", "b_qzeros", "topk_weights"
        )
        given |= tensors("sorted_token_ids", "expert_ids", "num_tokens_post_pad") | {"top_k": 2}
        given |= numbers("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "bit")
        return given | {"output": ints(3, 2, 4, device=device)}, {"output": "output"}
    if name == "moe_wna16_marlin_gemm":
        given = tensors("a", "b_q_weight", "b_bias_or_none", "b_scales", "a_scales", "global_scale")
        given |= {"b_zeros_or_none": None} | tensors("g_idx_or_none", "perm_or_none", "workspace")
        given |= tensors("sorted_token_ids", "expert_ids", "num_tokens_past_padded", "topk_weights")
        given |= {"moe_block_size": 8, "top_k": 2, "mul_topk_weights": True, "b_type_id": 2**50}
        given |= numbers("size_m", "size_n", "size_k") | {
            "is_full_k": False,
            "use_atomic_add": True,
        }
        given |= {"use_fp32_reduce": False, "is_zp_float": True}
        given |= numbers("thread_k", "thread_n", "blocks_per_sm")
        return given | {"out": ints(64, 48, device=device)}, {"out": "c_or_none"}
    given = tensors("b_q_weight", *["perm"] * name.startswith("gptq")) | numbers("size_k", "size_n")
    return given | {"num_bits": 4, "is_a_8bit": True, "out": ints(2, 96, device=device)}, {
        "out": None
    }


@pytest.mark.parametrize("name", list(VLLM)[5:])
def test_operators_that_only_vllm_has(device, name):
    given, outputs = vllm_only_call(name, device)

    def kernel(a):
        for parameter in given.keys() - outputs.keys():
            torch.testing.assert_close(getattr(a, parameter), given[parameter])
        results = [getattr(a, n) if n else ints(2, 96, device=device) for n in outputs.values()]
        for number, result in enumerate(results):
            result.fill_(100 + number)
        return results[0] if VLLM[name].endswith("Tensor") else None

    with provider(VLLM[name], device, kernel):
        getattr(ops, name)(*given.values())
        for number, output in enumerate(outputs):
            assert (given[output] == 100 + number).all()
        first = next(iter(outputs))
        with pytest.raises(ops.ArgumentError, match=f"{name}: {first} must have"):
            getattr(ops, name)(**given | {first: given[first][1:]})


def test_a_version_without_a_parameter_serves_the_calls_that_do_not_need_it(device):
    weight, out = ints(4, 48, device=device), ints(2, 96, device=device)
    with provider(providers.LATER_GPTQ_REPACK, device, lambda a: torch.ones_like(out)):
        ops.gptq_marlin_repack(weight, ints(0, device=device), 32, 48, 4, False, out)
        assert (out == 1).all()
        with pytest.raises(ops.UnsupportedError, match="does not take perm"):
            ops.gptq_marlin_repack(weight, ints(32, device=device), 32, 48, 4, False, out)


def test_an_error_in_a_provider_arrives_as_ours(device):
    def kernel(_):
        raise KeyError("no such tile")

    x = torch.ones(1, 2, 3, device=device)
    with (
        provider(VLLM["moe_sum"], device, kernel),
        pytest.raises(ops.BackendError, match=r"moe_sum: .*no such tile"),
    ):
        ops.moe_sum(x, x[:, 0].clone(), **LINKED)
