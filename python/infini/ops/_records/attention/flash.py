import torch

from infini.ops._records import (
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_same_bits,
    poisoned,
)
from infini.ops._records.attention.batch import (
    Batch,
    append,
    attention_cost,
    gather,
    random_batch,
    sample_batch,
    scoring_of,
    token_bytes,
)
from infini.ops._records.attention.reference import Scoring

_FP8_NOTE = "keys and values may be fp8, and then queries too"


def _unpacked(
    q: torch.Tensor,
    keys: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    offsets: tuple[torch.Tensor, torch.Tensor],
    scoring: Scoring,
) -> Batch:
    """The reverse of `Batch.packed`, `Batch.keys` and `Batch.offsets`."""
    query_counts, key_counts = (each.diff().tolist() for each in offsets)
    table = keys[2]
    k, v = (
        x.split(key_counts) if table is None else gather(x, table, key_counts) for x in keys[:2]
    )
    return Batch(q.split(query_counts), k, v, scoring)


def _lengths(*offsets: torch.Tensor) -> list[tuple[int, int]]:
    return list(zip(*(each.diff().tolist() for each in offsets), strict=True))


class FlashAttnVarlenFunc(Record):
    dtype_note = _FP8_NOTE

    def sample(self, make: Make) -> Arguments:
        return self._arguments(sample_batch(make, (2, 3), is_paged=False))

    def random(self, draw: Draw) -> Arguments:
        arguments = self._arguments(random_batch(draw))
        lse = poisoned(arguments["q"].shape[1::-1], torch.float32)
        return arguments | {"return_attn_probs": True, "softmax_lse": lse}

    def _arguments(self, batch: Batch) -> Arguments:
        (q, out), (k, v, table) = batch.packed(), batch.keys()
        arguments: Arguments = {"q": q, "k": k, "v": v, "block_table": table, "out": out}
        for suffix, sequences in (("q", batch.q), ("k", batch.k)):
            arguments[f"cu_seqlens_{suffix}"] = batch.offsets(sequences)
            arguments[f"max_seqlen_{suffix}"] = max(map(len, sequences))
        return arguments | batch.options()

    def verify(self, a: Values, r: Values) -> None:
        offsets = a.cu_seqlens_q, a.cu_seqlens_k
        batch = _unpacked(a.q, (a.k, a.v, a.block_table), offsets, scoring_of(a))
        batch.expected().check(r.out, r.softmax_lse.T if a.return_attn_probs else None)

    def cost(self, a: Values) -> Cost:
        lengths = _lengths(a.cu_seqlens_q, a.cu_seqlens_k)
        return attention_cost(a.q, a.out, token_bytes(a.k, a.v), lengths, a.causal)


class FlashAttention(Record):
    def sample(self, make: Make) -> Arguments:
        return self._arguments(sample_batch(make, (2, 3), is_paged=False))

    def random(self, draw: Draw) -> Arguments:
        return self._arguments(random_batch(draw, is_plain=True))

    def _arguments(self, batch: Batch) -> Arguments:
        (q, out), (k, v, table), scoring = batch.packed(), batch.keys(), batch.scoring
        return {
            "query": q,
            "key": k,
            "value": v,
            "block_table": table,
            "output": out,
            "cu_seqlens_q": batch.offsets(batch.q),
            "cu_seqlens_kv": batch.offsets(batch.k),
            "num_heads": q.shape[1],
            "num_kv_heads": k.shape[-2],
            "head_size": q.shape[2],
            "window_left": scoring.window_size[0],
            "window_right": scoring.window_size[1],
            "scale": scoring.softmax_scale,
            "causal": scoring.causal,
            "block_size": batch.page or 0,
        }

    def verify(self, a: Values, r: Values) -> None:
        keys, offsets = (a.key, a.value, a.block_table), (a.cu_seqlens_q, a.cu_seqlens_kv)
        scoring = Scoring(a.scale, a.causal, (a.window_left, a.window_right))
        _unpacked(a.query, keys, offsets, scoring).expected().check(r.output)

    def cost(self, a: Values) -> Cost:
        lengths = _lengths(a.cu_seqlens_q, a.cu_seqlens_kv)
        return attention_cost(a.query, a.output, token_bytes(a.key, a.value), lengths, a.causal)


class FlashAttnWithKvcache(Record):
    dtype_note = _FP8_NOTE

    def only_read(self, arguments: Arguments) -> tuple[str, ...]:
        return ("k_cache", "v_cache") if arguments.get("k") is None else ()

    def sample(self, make: Make) -> Arguments:
        return self._arguments(sample_batch(make, (1, 1), is_paged=True), new=1)

    def random(self, draw: Draw) -> Arguments:
        batch = random_batch(draw, draw.one_of(1, draw.size(33)))
        appends = batch.scoring.k_scale is None and draw.flag()
        new = draw.size(min(map(len, batch.k))) if appends else None
        return self._arguments(batch, new) | {"num_splits": draw.one_of(0, 1, 5)}

    def _arguments(self, batch: Batch, new: int | None) -> Arguments:
        """The last `new` keys of each sequence arrive with the call."""
        q, (k_cache, v_cache, table) = torch.stack(list(batch.q)), batch.caches()
        lengths = batch.key_lengths() - (new or 0)
        arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": lengths}
        arguments["out"] = batch.output_for(q)
        if new is not None:
            for name, sequences in (("k", batch.k), ("v", batch.v)):
                arguments[name] = torch.stack([x[len(x) - new :] for x in sequences])
                stale = torch.full_like(arguments[name], 9)
                cache = arguments[f"{name}_cache"]
                arguments[f"{name}_cache"] = append(cache, table, lengths.tolist(), stale)
        return arguments | {"block_table": table if batch.page else None} | batch.options()

    def verify(self, a: Values, r: Values) -> None:
        table = torch.arange(len(a.q))[:, None] if a.block_table is None else a.block_table
        sequences = []
        for new, before, after in ((a.k, a.k_cache, r.k_cache), (a.v, a.v_cache, r.v_cache)):
            cache = before if new is None else append(before, table, a.cache_seqlens.tolist(), new)
            assert_same_bits(after, cache)
            sequences.append(gather(cache, table, self._key_counts(a)))
        batch = Batch(list(a.q), sequences[0], sequences[1], scoring_of(a))
        batch.expected(torch.stack).check(r.out)

    def cost(self, a: Values) -> Cost:
        lengths = [(a.q.shape[1], keys) for keys in self._key_counts(a)]
        return attention_cost(a.q, a.out, token_bytes(a.k_cache, a.v_cache), lengths, a.causal)

    def _key_counts(self, a: Values) -> list[int]:
        return [
            length + (0 if a.k is None else a.k.shape[1]) for length in a.cache_seqlens.tolist()
        ]
