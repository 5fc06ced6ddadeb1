import math
from functools import partial

import torch

from tests.ops.norm import test_rms_norm
from tests.ops.sampling.reference import Distribution, uniforms
from tests.ops.sampling.test_apply_repetition_penalties import reference as penalized
from tests.ops.softmax.test_softmax import assert_softmax, causal_mask
from tests.properties.draw import extremes, poisoned
from tests.support import assert_close, assert_same_bits

MASKS = -math.inf, -math.inf, -6e4, -0.0, 9


def norm(draw, form):
    dtype, shape = draw.float_dtype(), draw.shape(1)
    x, residual = (draw.values(shape, dtype, (math.nan, math.inf, 0, 3e4)) for _ in range(2))
    weight, eps = draw.values(shape[-1:], dtype), draw.one_of(1e-6, 0.5)
    weight = draw.maybe(weight) if form == "fused" else weight
    total = x if form == "plain" else x + residual
    out, residual_out = poisoned(shape, dtype), poisoned(shape, dtype)
    arguments = {
        "plain": {"eps": eps, "out": out},
        "fused": {"residual": residual, "epsilon": eps},
        "add": {"residual": residual, "eps": eps, "out": out, "residual_out": residual_out},
    }[form]

    def check(r):
        expected = test_rms_norm.reference(total, weight, eps)
        assert_close(r.input if form == "fused" else r.out, expected, terms=shape[-1])
        if form != "plain":
            assert_close(r.residual if form == "fused" else r.residual_out, total)

    return {"input": x, "weight": weight, **arguments}, check


def scaled_softmax(draw):
    dtype, shape = draw.float_dtype(torch.float64), draw.shape(1)
    x, scale = draw.values(shape, dtype, (*MASKS, math.nan)), draw.one_of(1.0, 0.125, -2.0, 0.0)
    arguments = {"input": x, "scale": scale, "out": poisoned(shape, dtype)}
    return arguments, lambda r: assert_softmax(r.out, x.double() * scale)


def causal_softmax(draw):
    keys = draw.size(256)
    dtype, shape = draw.float_dtype(), (*draw.shape(0, 2, 6), draw.size(min(keys, 33)), keys)
    x = draw.values(shape, dtype, (*MASKS, math.nan))
    arguments = {"input": x, "out": poisoned(shape, dtype)}
    return arguments, lambda r: assert_softmax(r.out, x.double(), hidden=causal_mask(*shape[-2:]))


def softmax(draw):
    source, shape = draw.float_dtype(torch.float64), draw.shape(most_rank=4)
    x, dim = draw.values(shape, source, MASKS), draw.dim(len(shape))
    dtype = draw.maybe(draw.float_dtype())
    arguments = {"input": x, "dim": dim, "dtype": dtype, "out": poisoned(shape, dtype or source)}
    return arguments, lambda r: assert_softmax(r.out, x.to(r.out.dtype).double(), dim)


def argmax(draw):
    dtype = draw.float_dtype(torch.float64, torch.int8, torch.uint8, torch.int64)
    shape = tuple(max(size, 1) for size in draw.shape(most_rank=4))
    x = draw.values(shape, dtype, extremes(dtype))
    options = {"dim": draw.maybe(draw.dim(len(shape))), "keepdim": draw.flag()}
    expected = x.argmax(**options)
    arguments = {"input": x, **options, "out": poisoned(expected.shape, torch.int64)}
    return arguments, lambda r: assert_same_bits(r.out, expected)


def logits_of(draw, batch):
    shape = batch, draw.one_of(draw.size(least=1), draw.size(least=1), 8200)
    logits = draw.values(shape, draw.float_dtype(torch.float64), MASKS) * draw.one_of(1, 5, 0.01)
    logits[:, draw.integer(0, shape[1] - 1)] = 0.5  # Every row has a softmax.
    return logits


def sampler(draw, form):
    batch = draw.size(5)
    logits = logits_of(draw, batch)
    k = draw.indices([draw.one_of(1, batch)], draw.one_of(5, 60, 2000), -1)
    p = 1.1 * torch.rand(draw.one_of(1, batch))
    seed, offset, joint = draw.integer(0, 2**63 - 1), draw.integer(0, 2**40), False
    arguments = {"k": k, "p": p}
    if form == "from logits":
        joint = draw.flag()
        arguments = {"top_k": k, "top_p": p, "deterministic": True, "check_nan": False}
        arguments["filter_apply_order"] = "joint" if joint else "top_k_first"
    if form != "fresh":
        as_tensors = form == "seeded" and draw.flag()
        for name, value in {"seed": seed, "offset": offset}.items():
            arguments[name] = torch.tensor([value]) if as_tensors else value

    def check(r):
        rows = zip(logits, k.expand(batch).tolist(), p.expand(batch).tolist(), strict=True)
        for i, (row, *filters) in enumerate(rows):
            if form == "fresh":
                assert Distribution(row).probabilities(filters[0], filters[1] + 1e-5)[r.out[i]] > 0
            else:
                assert r.out[i] in Distribution(row).draws(
                    uniforms(seed, offset, i), *filters, joint
                )

    return {"logits": logits, **arguments, "out": poisoned([batch], torch.int32)}, check


def random_sample(draw):
    logits, topk = logits_of(draw, 1)[0], draw.size()
    random_val, topp, temperature = (draw.integer(1, 100) / 100 for _ in range(3))
    distribution = Distribution(logits, temperature)
    count, running = distribution.top_k(topk), distribution.running
    goal = random_val * min(running[count - 1], topp * running[-1])
    arguments = {"random_val": random_val, "topp": topp, "topk": topk, "temperature": temperature}

    def check(r):
        assert r.out.item() in distribution.tokens_between(goal, goal, count)

    return {"logits": logits, **arguments, "out": poisoned((), draw.index_dtype())}, check


def repetition_penalties(draw):
    shape, dtype = (draw.size(9), draw.size(least=1)), draw.float_dtype()
    logits, masks = draw.values(shape, dtype, extremes(dtype)), torch.rand(2, *shape) < 0.3
    penalties = (torch.rand(shape[0]) + 0.5).to(draw.float_dtype())
    arguments = {"logits": logits, "prompt_mask": masks[0], "output_mask": masks[1]}
    arguments["repetition_penalties"] = penalties
    recorded = masks[1].clone()
    if records := draw.flag():
        arguments["last_tokens"] = draw.indices(shape[:1], shape[1])
        recorded[torch.arange(shape[0]), arguments["last_tokens"]] = True

    def check(r):
        assert_close(r.logits, penalized(logits, masks[0] | recorded, penalties))
        assert not records or torch.equal(r.output_mask, recorded)

    return arguments, check


CALLS = {
    "apply_repetition_penalties": repetition_penalties,
    "rms_norm": partial(norm, form="plain"),
    "fused_add_rms_norm": partial(norm, form="fused"),
    "add_rms_norm": partial(norm, form="add"),
    "scaled_softmax": scaled_softmax,
    "scaled_softmax_infinilm": scaled_softmax,
    "causal_softmax": causal_softmax,
    "causal_softmax_infinilm": causal_softmax,
    "softmax": softmax,
    "softmax_infinilm": softmax,
    "argmax": argmax,
    "top_k_top_p_sample_infinilm": partial(sampler, form="seeded"),
    "top_k_top_p_sampling_from_logits": partial(sampler, form="from logits"),
    "top_k_top_p_sampler": partial(sampler, form="fresh"),
    "random_sample_infinilm": random_sample,
}
