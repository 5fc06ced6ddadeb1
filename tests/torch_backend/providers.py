"""Stand-ins for the packages that slot 16 links, registered under those packages' schemas."""

import contextlib
import sys
import types

import torch

# As flash-attn 2.8.3 registers it, from the annotations in its flash_attn_interface.py.
FLASH_VARLEN = (
    "flash_attn::_flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, "
    "Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, float dropout_p, "
    "float softmax_scale, bool causal, SymInt window_size_left=-1, SymInt window_size_right=-1, "
    "float softcap=0.0, Tensor? alibi_slopes=None, bool return_softmax=False, "
    "Tensor? block_table=None, Tensor? leftpad_k=None, Tensor? seqused_k=None, "
    "bool zero_tensors=False) -> (Tensor, Tensor, Tensor, Tensor)"
)

# As the libraries in vLLM 0.27.1 register them.
VLLM = {
    schema.partition("(")[0].partition("::")[2]: schema
    for schema in (
        "_moe_C::topk_softmax(Tensor! topk_weights, Tensor! topk_indices, "
        "Tensor! token_expert_indices, Tensor gating_output, bool renormalize, Tensor? bias, "
        "Tensor? is_padding) -> ()",
        "_moe_C::topk_sigmoid(Tensor! topk_weights, Tensor! topk_indices, "
        "Tensor! token_expert_indices, Tensor gating_output, bool renormalize, Tensor? bias, "
        "float routed_scaling_factor, Tensor? is_padding) -> ()",
        "_moe_C::grouped_topk(Tensor scores, int n_group, int topk_group, int topk, "
        "bool renormalize, float routed_scaling_factor, Tensor bias, int scoring_func) "
        "-> (Tensor, Tensor)",
        "_moe_C::moe_sum(Tensor input, Tensor! output, Tensor? topk_ids=None, "
        "Tensor? expert_map=None) -> ()",
        "_moe_C::moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, "
        "Tensor! sorted_token_ids, Tensor! experts_ids, Tensor! num_tokens_post_pad, "
        "Tensor? maybe_expert_map) -> ()",
        "_C::get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, "
        "Tensor! problem_sizes1, Tensor! problem_sizes2, Tensor! input_permutation, "
        "Tensor! output_permutation, int num_experts, int n, int k, Tensor? blockscale_offsets, "
        "bool is_gated) -> ()",
        "_moe_C::moe_wna16_gemm(Tensor input, Tensor! output, Tensor b_qweight, Tensor b_scales, "
        "Tensor? b_qzeros, Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids, "
        "Tensor num_tokens_post_pad, int top_k, int BLOCK_SIZE_M, int BLOCK_SIZE_N, "
        "int BLOCK_SIZE_K, int bit) -> Tensor",
        "_moe_C::moe_wna16_marlin_gemm(Tensor! a, Tensor? c_or_none, Tensor! b_q_weight, "
        "Tensor? b_bias_or_none, Tensor! b_scales, Tensor? a_scales, Tensor? global_scale, "
        "Tensor? b_zeros_or_none, Tensor? g_idx_or_none, Tensor? perm_or_none, Tensor! workspace, "
        "Tensor sorted_token_ids, Tensor! expert_ids, Tensor! num_tokens_past_padded, "
        "Tensor! topk_weights, int moe_block_size, int top_k, bool mul_topk_weights, "
        "int b_type_id, int size_m, int size_n, int size_k, bool is_full_k, bool use_atomic_add, "
        "bool use_fp32_reduce, bool is_zp_float, int thread_k, int thread_n, int blocks_per_sm) "
        "-> Tensor",
        "_C::awq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits, "
        "bool is_a_8bit) -> Tensor",
        "_C::gptq_marlin_repack(Tensor b_q_weight, Tensor perm, SymInt size_k, SymInt size_n, "
        "int num_bits, bool is_a_8bit) -> Tensor",
    )
}

# Two that have changed by vLLM 0.35.0.
LATER_GPTQ_REPACK = (
    "_C::gptq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits) "
    "-> Tensor"
)
LATER_MOE_ALIGN = VLLM["moe_align_block_size"].replace(") ->", ", Tensor(a!)? scatter_idx=None) ->")


@contextlib.contextmanager
def provider(schema, device, kernel):
    """Registers `kernel(arguments)`, which gets every parameter of the schema by name."""
    namespace, _, rest = schema.partition("::")
    parameters = torch._C.parse_schema(schema).arguments

    def by_name(*values):
        defaults = {p.name: p.default_value for p in parameters}
        return kernel(types.SimpleNamespace(**defaults | dict(zip(defaults, values, strict=False))))

    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.impl(library.define(rest), by_name, device.upper())
        yield


def attend(q, k, v, scale, causal):
    """One sequence with one KV head for each query head, and no wait for the device."""
    scores = torch.einsum("ihd,jhd->hij", q.float(), k.float()) * scale
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v.float())
    return out.to(q.dtype), scores.logsumexp(-1)


@contextlib.contextmanager
def flash_attn(device, calls):
    """The package, for calls with one sequence. It appends their arguments to `calls`."""

    def varlen(a):
        calls.append(a)
        return *attend(a.q, a.k, a.v, a.softmax_scale, a.causal), a.q.new_empty(0), a.q.new_empty(2)

    def flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k=None,
        v=None,
        rotary_cos=None,
        rotary_sin=None,
        cache_seqlens=None,
        cache_batch_idx=None,
        cache_leftpad=None,
        block_table=None,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        rotary_interleaved=True,
        alibi_slopes=None,
        num_splits=0,
        return_softmax_lse=False,
    ):
        calls.append(types.SimpleNamespace(**locals()))
        if k is not None:  # Into the last places, which is where the tests' lengths put them.
            k_cache[:, -k.shape[1] :], v_cache[:, -k.shape[1] :] = k, v
        out, lse = attend(q[0], k_cache[0], v_cache[0], softmax_scale, causal)
        return (out[None], lse[None]) if return_softmax_lse else out[None]

    name = "flash_attn.flash_attn_interface"
    sys.modules[name] = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    try:
        with provider(FLASH_VARLEN, device, varlen):
            yield
    finally:
        del sys.modules[name]
