"""Expert layers that people deploy. Each takes a call's inputs, and gives the ready call."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad, silu

from benchmarks.bench import Bench
from benchmarks.suites.experts._weights import MXFP4_GROUP_SIZE, Model, Routed, Weights
from benchmarks.suites.product.packed import GROUP_SIZE, INT4, gptq_words
from infini.ops._records.product.reference import SCALE_BLOCK

Peer = Callable[[Routed], Callable[[], Tensor]]

MARLIN_TILE = 128  # It takes no other sizes than multiples, so vLLM pads the layer with zeros.


def vllm_layers(module: str) -> Any:
    return importlib.import_module(f"vllm.model_executor.layers.{module}")


def torch_layer(tokens: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    experts, slots = ids.flatten().sort()
    every_expert = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    gate, up = grouped_mm(tokens[slots // ids.shape[1]], w1.mT, offs=ends).chunk(2, -1)
    results = grouped_mm(silu(gate) * up, w2.mT, offs=ends)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))
    return (results[rows].view(*ids.shape, -1) * weights[..., None]).sum(1).to(tokens.dtype)


def torch_peer(layer: Callable[..., Any], call: Routed) -> Callable[[], Tensor]:
    return lambda: layer(call.tokens, call.w1.values, call.w2.values, call.weights, call.ids)


def other_tiling(kind: str, mean_rows: float) -> dict[str, int]:
    """A tiling of vLLM's Triton kernel like those of its tuned files, which lack most shapes."""
    rows = 16 if mean_rows <= 8 else 32 if mean_rows <= 16 else 128
    is_tall = rows == 128
    return {
        "BLOCK_SIZE_M": 64 if is_tall and kind == "fp8" else rows,
        "BLOCK_SIZE_N": 256 if is_tall and kind == "bf16" else 128,
        "BLOCK_SIZE_K": 64 if is_tall and kind == "bf16" else 128,
        "GROUP_SIZE_M": 16 if is_tall else 1,
        "SPLIT_K": 1,
        "num_warps": 8 if is_tall and kind == "bf16" else 4,
        "num_stages": 4,
    }


def triton_peer(tiling: dict[str, int] | None, call: Routed) -> Callable[[], Tensor]:
    quantization = None
    if call.w1.scales is not None:
        quantization = vllm_layers("fused_moe.config").fp8_w8a8_moe_quant_config(
            call.w1.scales, call.w2.scales, block_shape=[SCALE_BLOCK, SCALE_BLOCK]
        )
    arguments = call.tokens, call.w1.values, call.w2.values, call.weights, call.ids

    def run() -> Any:
        with vllm_layers("fused_moe").override_config(tiling):
            layer = vllm_layers("fused_moe.fused_moe").fused_experts
            return layer(*arguments, quant_config=quantization)

    return run


def deepgemm_peer(call: Routed) -> Callable[[], Tensor]:
    """DeepGEMM's grouped products, with the kernels that vLLM puts around them."""
    deep_gemm = importlib.import_module("vllm.utils.deep_gemm")
    rows, fp8 = (
        vllm_layers("fused_moe.deep_gemm_utils"),
        vllm_layers("quantization.utils.fp8_utils"),
    )

    def multiply(a: tuple[Tensor, Tensor], b: Weights, experts: Tensor) -> Tensor:
        out = call.tokens.new_empty(len(a[0]), b.values.shape[1])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, (b.values, b.scales), out, experts)
        return out

    def run() -> Tensor:
        quantized = fp8.per_token_group_quant_fp8(call.tokens, SCALE_BLOCK, use_ue8m0=False)
        values, scales, experts, places, alignment = rows.deepgemm_moe_permute(
            *quantized, call.ids, len(call.w1.values), None, None
        )
        with deep_gemm.mk_alignment_scope(alignment):
            gate_up = multiply((values, scales), call.w1, experts)
            inner = fp8.silu_mul_per_token_group_quant_fp8_colmajor(gate_up, use_ue8m0=False)
            results = multiply(inner, call.w2, experts)
        out = torch.empty_like(call.tokens)
        rows.deepgemm_unpermute_and_reduce(results, call.ids, call.weights, places, None, out)
        return out

    return run


def for_marlin(weights: Weights, parts: int) -> tuple[Tensor, Tensor]:
    """The codes and scales, where each matrix is `parts` above one another."""
    kernels = importlib.import_module("vllm._custom_ops")
    marlin = vllm_layers("quantization.utils.marlin_utils")
    is_int4 = weights.format == INT4
    group_size = GROUP_SIZE if is_int4 else MXFP4_GROUP_SIZE
    k = weights.k + -weights.k % MARLIN_TILE

    def padded(matrix: Tensor, columns: int, value: int) -> Tensor:
        split = matrix.unflatten(0, (parts, -1))
        margins = 0, columns - split.shape[2], 0, -split.shape[1] % MARLIN_TILE
        return pad(split, margins, value=value).flatten(0, 1)

    def convert(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        words = gptq_words(padded(codes, k, 8 if is_int4 else 0))
        n = words.shape[1]
        scales = marlin.marlin_permute_scales(
            padded(scales, k // group_size, 1).T, k, n, group_size
        )
        if not is_int4:
            fp4 = vllm_layers("quantization.utils.marlin_utils_fp4")
            scales = fp4.mxfp4_marlin_process_scales(scales)
        return kernels.gptq_marlin_repack(words, words.new_empty(0), k, n, 4), scales

    codes, scales = zip(
        *map(convert, cast(Tensor, weights.codes), cast(Tensor, weights.scales)), strict=True
    )
    return torch.stack(codes), torch.stack(scales)


def marlin_peer(
    converted: Callable[[Weights, int], tuple[Tensor, Tensor]], call: Routed
) -> Callable[[], Tensor]:
    types = importlib.import_module("vllm.scalar_type").scalar_types
    code_type = types.uint4b8 if call.w1.format == INT4 else types.float4_e2m1f
    (w1, w1_scales), (w2, w2_scales) = converted(call.w1, 2), converted(call.w2, 1)
    hidden = call.tokens.shape[1]
    tokens = pad(call.tokens, (0, -hidden % MARLIN_TILE))
    marlin = vllm_layers("quantization.utils.marlin_utils")
    workspace = marlin.marlin_make_workspace_new(tokens.device, 4)
    arguments = tokens, w1, w2, None, None, w1_scales, w2_scales, call.weights, call.ids
    layer = vllm_layers("fused_moe.experts.marlin_moe").fused_marlin_moe
    return lambda: layer(*arguments, code_type.id, workspace=workspace)[:, :hidden]


def peers_for(bench: Bench, model: Model, kind: str, tokens: int) -> dict[str, Peer]:
    """Those that take seconds to compile join only where they can be the fastest."""
    mean_rows = tokens * model.top_k / model.experts
    peers: dict[str, Peer] = {}
    if kind == "bf16":
        compiled = bench.compiled(torch_layer) if mean_rows > 64 else {}
        peers["torch"] = functools.partial(torch_peer, compiled.get("compile", torch_layer))
    if not bench.has_vllm:
        return peers
    if kind in ("int4", "mxfp4"):
        return {"marlin": functools.partial(marlin_peer, functools.cache(for_marlin))}
    peers["triton"] = functools.partial(triton_peer, None)
    peers["triton retiled"] = functools.partial(triton_peer, other_tiling(kind, mean_rows))
    if kind == "fp8" and mean_rows >= 64:
        peers["deepgemm"] = deepgemm_peer
    return peers
