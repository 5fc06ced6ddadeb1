"""Min-p in `top_k_top_p_sample_infinilm`."""

import math

import pytest
import torch

from infini import ops
from infini.ops._records.sampling.reference import Distribution
from tests.support import cases, smoke
from tests.support.sampling import (
    FILTERS,
    SHAPES_OF_ROW,
    assert_fits,
    filter_tensors,
    repeated,
    row_of,
    run_and_verify,
)

sample = ops.top_k_top_p_sample_infinilm


def draw(target, logits, **settings):
    out = target.output(logits.shape[:1], torch.int32)
    settings = {"seed": [1], "offset": [0]} | settings
    target.run(sample, logits, out=out, **{name: target.input(x) for name, x in settings.items()})
    return out.cpu()


@cases("has_k", [True, False])  # Only without `k` does a GPU tag the tokens with their bins.
@cases(
    "size, shape, layout, dtype",
    [
        smoke(1000, "normal", "contiguous", torch.float32),
        (1003, "peaked", "strided", torch.float64),
        (8191, "normal", "odd", torch.bfloat16),
        *((33001, shape, "contiguous", torch.float32) for shape in SHAPES_OF_ROW),
    ],
)
def test_each_draw_is_the_one_that_a_sort_gives(target, size, shape, layout, dtype, has_k):
    rows = len(FILTERS)
    k, p = filter_tensors(target, FILTERS)
    run_and_verify(
        target,
        sample,
        logits=target.input(row_of(size, shape, dtype)[0].expand(rows, -1), layout),
        k=k if has_k else None,
        p=p,
        min_p=target.input([0.05, 0.5, 0.9999, 0.3, 0.01, 0.1, 1e-3, 0.02, 1e-6, 1, 0], layout),
        temperature=target.input([1.25]),
        seed=target.input([size]),
        offset=target.input([7]),
        out=target.output([rows], torch.int32),
    )


@pytest.mark.one_width
@cases("temperature, expected", [(1.0, [2 / 3, 1 / 3, 0]), (2.0, [0.4727, 0.3343, 0.1930])])
def test_probabilities_are_compared_after_the_temperature(target, temperature, expected):
    logits = repeated(target, torch.tensor([0.6, 0.3, 0.1]).log() - 5, 600)
    tokens = draw(target, logits, min_p=[0.2], temperature=[temperature])
    assert_fits(tokens, torch.tensor(expected).double().numpy())


@pytest.mark.one_width
def test_top_p_is_a_share_of_what_min_p_leaves(target):
    row = torch.tensor([0.4, 0.3] + [0.03] * 10).log()
    assert Distribution(row).kept(None, 0.5) == 2
    assert set(draw(target, repeated(target, row, 40), p=[0.5], min_p=[0.1]).tolist()) == {0}


@cases("filters", [{}, {"k": [50]}, {"p": [0.9]}])
def test_a_min_p_that_is_off_changes_no_token(target, filters):
    logits = target.input(3 * torch.randn(4, 9000))
    off = draw(target, logits, min_p=[0, -1, math.nan, 1e-30], **filters)
    assert off.tolist() == draw(target, logits, **filters).tolist()


@pytest.mark.one_width
@cases("min_p, kept", [(1.0, {1, 3}), (7.0, {1, 3}), (math.inf, {1, 3}), (0.5, {0, 1, 3})])
def test_a_token_at_the_limit_stays(target, min_p, kept):
    logits = repeated(target, [-math.log(2), 0, -0.7, -0.0, -math.inf], 60)
    assert set(draw(target, logits, min_p=[min_p]).tolist()) == kept


@cases("temperature", [1e-5, 1e-40])
def test_a_tiny_temperature_leaves_the_best_token(target, temperature):
    logits = repeated(target, torch.tensor([-math.inf, 30, 31, 5]).half(), 9)
    assert set(draw(target, logits, min_p=[1e-9], temperature=[temperature]).tolist()) == {2}
