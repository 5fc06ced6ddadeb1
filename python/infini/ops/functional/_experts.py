"""Routing tokens to experts, and the experts' layer."""

import math
from collections.abc import Sequence

from infini.ops._frameworks import Array, DType
from infini.ops.errors import ArgumentError
from infini.ops.functional._outputs import compute, compute_many, is_known, shape_of


def _choices(
    operator: str, scores: Array, topk: int, *dtypes: DType
) -> list[tuple[tuple[int, ...], DType]]:
    if is_known(topk < 0):
        raise ArgumentError(f"{operator}: topk must not be negative, got {topk}")
    return [((*shape_of(scores)[:1], topk), dtype) for dtype in dtypes]


def topk_softmax(
    gating_output: Array,
    topk: int,
    renormalize: bool = False,
    e_score_correction_bias: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The best `topk` of the softmax over `[T, E]`, as vLLM's `fused_topk`.

    Returns `topk_weights`, `topk_ids` and `token_expert_indices`, each `[T, topk]`.
    """
    outputs = _choices("topk_softmax", gating_output, topk, "float32", "int32", "int32")
    arguments = (gating_output, e_score_correction_bias, None, renormalize)
    weights, ids, sources = compute_many("topk_softmax", gating_output, outputs, *arguments)
    return weights, ids, sources


def topk_sigmoid(
    gating_output: Array,
    topk: int,
    renormalize: bool = False,
    e_score_correction_bias: Array | None = None,
    routed_scaling_factor: float = 1.0,
) -> tuple[Array, Array, Array]:
    """As `topk_softmax`, with sigmoid scores, and the weights times `routed_scaling_factor`."""
    outputs = _choices("topk_sigmoid", gating_output, topk, "float32", "int32", "int32")
    arguments = (gating_output, e_score_correction_bias, None, renormalize, routed_scaling_factor)
    weights, ids, sources = compute_many("topk_sigmoid", gating_output, outputs, *arguments)
    return weights, ids, sources


def grouped_topk(
    scores: Array,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Array,
    scoring_func: int = 0,
) -> tuple[Array, Array]:
    """Weights and ids of the best `topk` experts in the best `topk_group` groups, as in vLLM."""
    weights, ids = compute_many(
        "grouped_topk",
        scores,
        _choices("grouped_topk", scores, topk, "float32", "int32"),
        *(scores, bias, num_expert_group, topk_group, topk, renormalize),
        *(routed_scaling_factor, scoring_func),
    )
    return weights, ids


def fused_experts(
    hidden_states: Array,
    w1: Array,
    w2: Array,
    topk_weights: Array,
    topk_ids: Array,
    expert_map: Array | None = None,
    w1_bias: Array | None = None,
    w2_bias: Array | None = None,
    w1_scale: Array | None = None,
    w2_scale: Array | None = None,
    activation: str = "silu",
    activation_params: Sequence[float] = (),
    w1_format: str = "",
    w2_format: str = "",
    quantize_input: bool = False,
) -> Array:
    """Each token `[D]` through its experts, `w1` `[E, 2 * I, D]` and `w2` `[E, D, I]`, as in vLLM.

    Returns the sum of their outputs, weighted by `topk_weights`.
    """
    return compute(
        "fused_experts",
        hidden_states,
        shape_of(hidden_states),
        *(hidden_states, w1, w2, topk_weights, topk_ids, expert_map),
        *(w1_bias, w2_bias, w1_scale, w2_scale),
        *(activation, list(activation_params), w1_format, w2_format, quantize_input),
    )


def moe_sum(input: Array, topk_ids: Array | None = None, expert_map: Array | None = None) -> Array:
    """Sums `[T, K, D]` over `K`, as in vLLM, skipping ids that are negative or mapped to one."""
    shape = shape_of(input)
    return compute("moe_sum", input, shape[:1] + shape[2:], input, topk_ids, expert_map)


def moe_align_block_size(
    topk_ids: Array,
    block_size: int,
    num_experts: int,
    expert_map: Array | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = True,
) -> tuple[Array, Array, Array]:
    """Sorts tokens by expert and pads each run to whole blocks, as in vLLM.

    Returns `sorted_token_ids`, `expert_ids` and `num_tokens_post_padded`. `pad_sorted_ids` makes
    the first a whole number of blocks long.

    Tokens of experts that `expert_map` maps to -1 are dropped. That is not vLLM's default, which is
    `ignore_invalid_experts=False`: they keep their blocks, whose expert is -1.
    """
    block = max(block_size, 1)
    slots = math.prod(shape_of(topk_ids)) + max(num_experts, 0) * (block - 1)
    blocks = (slots + block - 1) // block
    if pad_sorted_ids:
        slots = blocks * block
    sorted_ids, expert_ids, total = compute_many(
        "moe_align_block_size",
        topk_ids,
        [((slots,), "int32"), ((blocks,), "int32"), ((1,), "int32")],
        *(topk_ids, expert_map, num_experts, block_size),
        after=(ignore_invalid_experts,),
    )
    return sorted_ids, expert_ids, total
