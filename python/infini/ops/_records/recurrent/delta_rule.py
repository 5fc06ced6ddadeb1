import math

import torch
from torch import Tensor

from infini.ops._records import (
    TOKENS,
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
from infini.ops._records.recurrent.batch import RandomBatch, Span, largest, spans
from infini.ops._records.sample import HEAD_DIM, HEADS, KV_HEADS

# With a shorter `max_seqlen`, no kernel rounds its operands.
LEAST_CHUNKED_LENGTH = 32


class Recurrence:
    """The rule token by token, in float64."""

    def __init__(self, a: Values) -> None:
        self._a = a
        q, k = a.q.double(), a.k.double()
        if a.use_qk_l2norm:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q * (max(q.shape[2], 1) ** -0.5 if a.scale is None else a.scale)
        group = a.v.shape[1] // max(q.shape[1], 1)
        self._q, self._k = (x.repeat_interleave(group, 1) for x in (q, k))
        g, self._beta = a.g.double(), a.beta.double()
        if a.A_log is not None:
            x = g + a.dt_bias.double()
            g = -a.A_log.double().exp() * x.logaddexp(torch.zeros_like(x))
            self._beta = self._beta.sigmoid()
        self._decay = g.exp()

        self.out = torch.zeros(a.v.shape, dtype=torch.float64)
        self.states: dict[int, Tensor] = {}  # Those that are written.
        # The size of the terms that make up a state, and an output.
        self.state_size = self.out_size = 0.0
        for span in spans(a):
            self._walk(span)

    def _walk(self, span: Span) -> None:
        a = self._a
        state = a.state[span.state].double()
        state = state if span.has_initial_state else torch.zeros_like(state)
        size = largest(state)
        for step, row in enumerate(range(span.rows.start, span.rows.stop)):
            key, beta = self._k[row], self._beta[row, :, None]
            state = state * self._decay[row, :, None, None]
            update = beta * (a.v[row].double() - (state @ key[..., None])[..., 0])
            state = state + update[..., None] * key[:, None]
            self.out[row] = (state @ self._q[row, ..., None])[..., 0]
            size = max(size, largest(update) * largest(key))
            if a.num_accepted_tokens is not None:
                self.states[int(a.state_indices[span.number, step])] = state
        if a.num_accepted_tokens is None:
            self.states[span.state] = state
        self.states.pop(-1, None)
        size = max(size, largest(state))
        self.state_size = max(self.state_size, size)
        query_size = largest(self._q[span.rows].norm(dim=-1))
        self.out_size = max(self.out_size, size * query_size, largest(self.out[span.rows]))

    def check(self, out: Tensor, states: Tensor, rounds_operands: bool) -> None:
        a, states = self._a, states.cpu()
        terms = a.q.shape[2] + len(a.q)
        # An output and a state are each three products away from the inputs.
        slack = 3 if rounds_operands else 1
        assert_close(out, self.out, scale=slack * self.out_size, terms=terms)
        for index, state in enumerate(states):
            if index not in self.states:
                assert_same_numbers(state, a.state[index])
                continue
            state = state.to(a.q.dtype) if rounds_operands else state
            assert_close(state, self.states[index], scale=slack * self.state_size, terms=terms)


class GatedDeltaRule(Record):
    dtype_note = "the state may be fp32"

    def sample(self, make: Make) -> Arguments:
        return {
            **{name: make.values(TOKENS, KV_HEADS, HEAD_DIM) for name in ("q", "k")},
            "v": make.values(TOKENS, HEADS, HEAD_DIM),
            **{name: make.values(TOKENS, HEADS) for name in ("g", "beta")},
            **{name: make.values(HEADS, dtype=torch.float32) for name in ("A_log", "dt_bias")},
            "cu_seqlens": make.ints(0, 1, TOKENS),
            "state_indices": make.ints(2, 0),
            "max_seqlen": TOKENS - 1,
            "state": make.values(3, HEADS, HEAD_DIM, HEAD_DIM, scale=0.1, dtype=torch.float32),
            "out": make.out(TOKENS, HEADS, HEAD_DIM),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, batch = draw.float_dtype(), RandomBatch(draw, 65, has_state_per_token=True)
        key_heads, key_dim, value_dim = draw.size(2), draw.size(256), draw.size(129)
        tokens, heads = batch.tokens, key_heads * draw.integer(1, 3)
        normalizes = draw.flag()
        # The recurrence diverges if keys are much longer than 1.
        q, k = (draw.values((tokens, key_heads, key_dim), dtype) for _ in range(2))
        k = k if normalizes else k / (2 * math.sqrt(key_dim + 4))
        g, beta = (draw.values((tokens, heads), draw.float_dtype()) for _ in range(2))
        if draw.flag():
            raw = {name: draw.values((heads,), draw.float_dtype()) for name in ("A_log", "dt_bias")}
        else:
            raw, g, beta = {}, -g.abs() * draw.one_of(0.1, 0, 20), beta.sigmoid()
        state_shape = batch.states, heads, value_dim, key_dim
        return {
            "q": q,
            "k": k,
            "v": draw.values((tokens, heads, value_dim), dtype),
            "g": g,
            "beta": beta,
            **raw,
            **batch.arguments,
            "max_seqlen": draw.one_of(batch.longest, 0, 1000),
            "scale": draw.one_of(None, 1.0, -0.25),
            "use_qk_l2norm": normalizes,
            "state": draw.values(state_shape, draw.one_of(torch.float32, dtype)) / 8,
            "out": poisoned((tokens, heads, value_dim), dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        rounds_operands = a.q.dtype != torch.float32 and a.max_seqlen >= LEAST_CHUNKED_LENGTH
        Recurrence(a).check(r.out, r.state, rounds_operands)

    def cost(self, a: Values) -> Cost:
        sequences = len(a.q) if a.cu_seqlens is None else len(a.cu_seqlens) - 1
        stores = sequences if a.num_accepted_tokens is None else len(a.q)
        state_bytes = (sequences + stores) * size_bytes(a.state[:1])
        moved = size_bytes(a.q, a.k, a.v, a.g, a.beta, a.out) + state_bytes
        return Cost(moved, 6 * a.v.numel() * a.q.shape[2])
