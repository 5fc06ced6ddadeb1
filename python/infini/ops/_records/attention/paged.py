import dataclasses

import torch

from infini.ops._records import (
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
)
from infini.ops._records.attention.batch import (
    Batch,
    attention_cost,
    gather,
    random_batch,
    sample_batch,
    token_bytes,
)
from infini.ops._records.attention.reference import Scoring


class PagedAttentionPrefillInfinilm(Record):
    def sample(self, make: Make) -> Arguments:
        return self._arguments(sample_batch(make, (2, 3), is_paged=True))

    def random(self, draw: Draw) -> Arguments:
        return self._arguments(self._random_batch(draw, None))

    def _random_batch(self, draw: Draw, queries: int | None) -> Batch:
        batch = random_batch(draw, queries, is_plain=True)
        slopes = draw.maybe(torch.linspace(0.01, 0.3, batch.q[0].shape[1]))
        scoring = Scoring(batch.scoring.softmax_scale, alibi_slopes=slopes)
        return dataclasses.replace(batch, scoring=scoring, page=draw.size(64, 1))

    def _arguments(self, batch: Batch) -> Arguments:
        (q, out), (k, v, table) = batch.packed(), batch.caches()
        return {
            "q": q,
            "k_cache": k.transpose(1, 2),
            "v_cache": v.transpose(1, 2),
            "out": out,
            "block_tables": table,
            "seq_lens": batch.key_lengths(),
            "scale": batch.scoring.softmax_scale,
            "alibi_slopes": batch.scoring.alibi_slopes,
            "cum_seq_lens_q": batch.offsets(batch.q),
        }

    def _query_counts(self, a: Values) -> list[int]:
        return list(a.cum_seq_lens_q.diff().tolist())

    def verify(self, a: Values, r: Values) -> None:
        k, v = (
            gather(cache.transpose(1, 2), a.block_tables, a.seq_lens.tolist())
            for cache in (a.k_cache, a.v_cache)
        )
        scoring = Scoring(a.scale, causal=True, alibi_slopes=a.alibi_slopes)
        Batch(a.q.split(self._query_counts(a)), k, v, scoring).expected().check(r.out)

    def cost(self, a: Values) -> Cost:
        lengths = zip(self._query_counts(a), a.seq_lens.tolist(), strict=True)
        size = token_bytes(a.k_cache.transpose(1, 2), a.v_cache.transpose(1, 2))
        return attention_cost(a.q, a.out, size, lengths, causal=True)


class PagedAttentionInfinilm(PagedAttentionPrefillInfinilm):
    def sample(self, make: Make) -> Arguments:
        return self._arguments(sample_batch(make, (1, 1), is_paged=True))

    def random(self, draw: Draw) -> Arguments:
        return self._arguments(self._random_batch(draw, 1))

    def _arguments(self, batch: Batch) -> Arguments:
        arguments = super()._arguments(batch)
        del arguments["cum_seq_lens_q"]
        return arguments

    def _query_counts(self, a: Values) -> list[int]:
        return [1] * len(a.q)
