import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
    size_bytes,
)
from infini.ops._records.compare import assert_same_numbers
from infini.ops._records.recurrent.batch import RandomBatch, largest, spans


class CausalConv1d(Record):
    def sample(self, make: Make) -> Arguments:
        return {
            "x": make.padded_rows(),
            "weight": make.values(WIDTH, 4),
            "bias": make.values(WIDTH),
            "cu_seqlens": make.ints(0, 1, TOKENS),
            "state_indices": make.ints(2, 0),
            "conv_state": make.values(3, 3, WIDTH).mT,
            "out": make.out(TOKENS, WIDTH),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, channels = draw.float_dtype(), draw.size(520)
        width = draw.one_of(4, draw.integer(2, 8))
        batch = RandomBatch(draw, 129, has_state_per_token=False)
        columns = width - 2 + max(batch.drafts, 1) + draw.integer(0, 1)
        return batch.arguments | {
            "x": draw.values((batch.tokens, channels), dtype),
            "weight": draw.values((channels, width), dtype),
            "bias": draw.maybe(draw.values((channels,), dtype)),
            "activation": draw.one_of("silu", "none"),
            "out": poisoned((batch.tokens, channels), dtype),
            "conv_state": draw.values((batch.states, channels, columns), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        out, states = torch.zeros(a.x.shape, dtype=torch.float64), a.conv_state.clone()
        width, largest_term = a.weight.shape[1], 0.0
        for span in spans(a):
            past = a.conv_state[span.state, :, span.accepted - 1 :][:, : width - 1]
            past = past if span.has_initial_state else torch.zeros_like(past)
            z = torch.cat([past, a.x[span.rows].T], 1)
            terms = z.double().unfold(1, width, 1) * a.weight.double()[:, None]
            sums = terms.sum(-1).T + (0 if a.bias is None else a.bias.double())
            out[span.rows] = sums * sums.sigmoid() if a.activation == "silu" else sums
            largest_term = max(largest_term, largest(terms))
            kept = z[:, 1 - width :] if a.num_accepted_tokens is None else z[:, 1:]
            states[span.state, :, : kept.shape[1]] = kept
        # The terms cancel in fp32, whatever the dtype.
        rounding = torch.finfo(torch.float32).eps / torch.finfo(a.x.dtype).eps
        assert_close(r.out, out, scale=rounding * largest_term, terms=width)
        assert_same_numbers(r.conv_state, states)

    def cost(self, a: Values) -> Cost:
        sequences = len(a.x) if a.cu_seqlens is None else len(a.cu_seqlens) - 1
        state_bytes = sequences * size_bytes(a.weight[:, 1:])
        return Cost(size_bytes(a.x, a.weight, a.bias, a.out) + 2 * state_bytes)
