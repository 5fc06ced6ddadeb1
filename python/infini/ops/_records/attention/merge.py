import math

import torch

from infini.ops._records import (
    TOKENS,
    Arguments,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
)
from infini.ops._records.sample import HEAD_DIM, HEADS

_PARTS = "prefix", "suffix"


class MergeAttnStates(Record):
    def sample(self, make: Make) -> Arguments:
        shape = TOKENS, HEADS, HEAD_DIM
        return {
            **{f"{part}_output": make.values(*shape) for part in _PARTS},
            **{f"{part}_lse": make.values(HEADS, TOKENS, dtype=torch.float32) for part in _PARTS},
            "out": make.out(*shape),
            "out_lse": make.out(HEADS, TOKENS, dtype=torch.float32),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, tokens, heads = draw.float_dtype(), draw.size(33), draw.size(9)
        shape = tokens, heads, draw.size(520)
        arguments = {"out": poisoned(shape, dtype)}
        for part in _PARTS:
            lse = 3 * draw.values((heads, tokens), torch.float32, (math.inf, -math.inf, 100, -100))
            output = draw.values(shape, dtype).masked_fill(lse.T.isinf()[..., None], math.nan)
            arguments |= {f"{part}_output": output, f"{part}_lse": lse}
        return arguments | {"out_lse": poisoned((heads, tokens), torch.float32)}

    def verify(self, a: Values, r: Values) -> None:
        lse = torch.stack([a.prefix_lse, a.suffix_lse]).double()
        lse = lse.masked_fill(lse.isinf(), -math.inf)
        terms = torch.stack([a.prefix_output, a.suffix_output]) * lse.softmax(0).mT[..., None]
        # The inputs are about 1, and the two terms may cancel.
        assert_close(r.out, terms.masked_fill(lse.isinf().mT[..., None], 0).sum(0), scale=1)
        if r.out_lse is not None:
            total = lse.logsumexp(0)
            assert_close(r.out_lse, total.masked_fill(total.isinf(), math.inf), scale=1)
