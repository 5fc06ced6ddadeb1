import math
from functools import partial

import torch

from tests.ops.experts.test_expert_routing import assert_routed, grouped_merits, routing
from tests.ops.experts.test_moe_align_block_size import assert_aligned
from tests.properties.draw import poisoned
from tests.support import assert_close


def coarse(draw, *shape):
    """Many ties, and no two merits so close that fp32 could swap them."""
    return (torch.randint(-16, 16, shape) / 8).to(draw.float_dtype())


def routing_outputs(draw, names, tokens, top_k):
    dtypes = torch.float32, draw.index_dtype(), torch.int32
    return {n: poisoned((tokens, top_k), dtype) for n, dtype in zip(names, dtypes, strict=False)}


def routed(outputs, expected, terms):
    return lambda r: assert_routed([getattr(r, name) for name in outputs], expected, terms)


def gating(draw, sigmoid):
    tokens, experts, renormalize = draw.size(17), draw.size(520, 1), draw.flag()
    x, bias, top_k = (
        coarse(draw, tokens, experts),
        draw.maybe(coarse(draw, experts)),
        draw.size(min(experts, 33)),
    )
    scores = x.double().sigmoid() if sigmoid else x.double().softmax(1)
    merits = scores if bias is None else scores + bias
    names = "topk_weights", "topk_ids" if sigmoid else "topk_indices", "token_expert_indices"
    outputs = routing_outputs(draw, names, tokens, top_k)
    options = (
        {"e_score_correction_bias": bias, "routed_scaling_factor": 1.0}
        if sigmoid
        else {"bias": bias}
    )
    arguments = {"gating_output": x, "renormalize": renormalize, **options, **outputs}
    return arguments, routed(outputs, routing(scores, merits, top_k, renormalize), experts)


def topksoftmax(draw):
    x, norm = coarse(draw, draw.size(17), draw.size(520, 1)), draw.flag()
    top_k = draw.size(min(x.shape[1], 33))
    outputs = routing_outputs(draw, ("values", "indices"), len(x), top_k)
    expected = routing(x.double().softmax(1), x, top_k, norm)
    return {"input": x, "topk": top_k, "norm": norm, **outputs}, routed(
        outputs, expected, x.shape[1]
    )


def grouped_topk(draw):
    tokens, groups, group_size = draw.size(17), draw.size(33, 1), draw.size(33, 1)
    kept = draw.integer(1, groups)
    top_k = draw.size(min(kept * group_size, 33))
    x, bias = coarse(draw, tokens, groups * group_size), coarse(draw, groups * group_size)
    outputs = routing_outputs(draw, ("topk_values", "topk_indices"), tokens, top_k)
    expected = routing(
        x.double(), grouped_merits(x.double() + bias, groups, kept), top_k, False, -2
    )
    arguments = {"scores": x, "bias": bias, "num_expert_group": groups, "topk_group": kept}
    arguments |= {"topk": top_k, "renormalize": False, "routed_scaling_factor": -2.0}
    return arguments | {"scoring_func": 0, **outputs}, routed(outputs, expected, 1)


def ids_and_map(draw, shape, experts):
    """The ids, a map or `None`, and the ids after it."""
    ids, expert_map = (
        draw.indices(shape, experts, -1),
        draw.maybe(draw.indices([experts], experts, -1)),
    )
    return ids, expert_map, ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)


def moe_sum(draw):
    shape = draw.size(9), draw.size(9), draw.size(256)
    x = draw.values(shape, draw.float_dtype(), (math.nan, math.inf))
    ids, expert_map, final_ids = ids_and_map(draw, shape[:2], 5)
    arguments, terms = {"input": x, "output": poisoned(shape[::2], x.dtype)}, x.double()
    if draw.flag():
        arguments |= {"topk_ids": ids, "expert_map": expert_map}
        terms = terms.where(final_ids[..., None] >= 0, 0)
    return arguments, lambda r: assert_close(r.output, terms.sum(1), scale=1, terms=shape[1])


def moe_align_block_size(draw):
    experts, block_size = draw.size(129, 1), draw.size(17, 1)
    ids, expert_map, final_ids = ids_and_map(draw, (draw.size(256), draw.size(8)), experts)
    room = ids.numel() + experts * (block_size - 1)
    sizes = {"sorted_token_ids": room, "experts_ids": room // block_size, "num_tokens_post_pad": 1}
    arguments = {"topk_ids": ids, "expert_map": expert_map, "num_experts": experts}
    arguments |= {name: poisoned([size], draw.index_dtype()) for name, size in sizes.items()}

    def check(r):
        assert_aligned([getattr(r, n) for n in sizes], final_ids.flatten().tolist(), block_size)

    return arguments | {"block_size": block_size}, check


CALLS = {
    "topk_softmax": partial(gating, sigmoid=False),
    "topk_sigmoid": partial(gating, sigmoid=True),
    "topksoftmax_infinilm": topksoftmax,
    "grouped_topk": grouped_topk,
    "moe_sum": moe_sum,
    "moe_align_block_size": moe_align_block_size,
}
