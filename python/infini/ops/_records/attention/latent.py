import torch

from infini.ops._records import Arguments, Cost, Draw, Make, Record, Values, poisoned
from infini.ops._records.attention.batch import Batch, attention_cost, gather
from infini.ops._records.attention.reference import Scoring
from infini.ops._records.cache.writes import FP8_DTYPES, decoded
from infini.ops._records.sample import HEAD_DIM, HEADS, PAGE_SIZE


class FlashMlaWithKvcache(Record):
    dtype_note = "the cache may be fp8"

    def sample(self, make: Make) -> Arguments:
        q = [make.values(1, HEADS, HEAD_DIM + 16) for _ in range(2)]
        k = [make.values(count, 1, HEAD_DIM + 16) for count in (34, 16)]
        batch = Batch(q, k, k, Scoring(0.1, causal=True), PAGE_SIZE, rest=0.5)
        return self._arguments(batch, HEAD_DIM, "auto")

    def random(self, draw: Draw) -> Arguments:
        dtype, count, heads = draw.float_dtype(), draw.size(4, 1), draw.size(33, 1)
        latent, rotated = draw.one_of((512, 64), (draw.size(520, 1), draw.size(33)))
        format_ = draw.one_of("auto", "auto", *FP8_DTYPES)
        stored = dtype if format_ == "auto" else getattr(torch, FP8_DTYPES[format_])
        q = list(2 * draw.values((count, draw.size(3), heads, latent + rotated), dtype))
        k = [draw.values((draw.size(256), 1, latent + rotated), stored) for _ in range(count)]
        scoring = Scoring(0.05, draw.flag(), sinks=draw.maybe(torch.linspace(-2, 6, heads)))
        batch = Batch(q, k, k, scoring, draw.size(64, 1), draw.index_dtype())
        arguments = self._arguments(batch, latent, format_)
        if format_ != "auto" and draw.flag():
            arguments["kv_cache"] = arguments["kv_cache"].view(torch.uint8)
        return arguments | {"scale": torch.tensor([0.75])}

    def _arguments(self, batch: Batch, latent: int, kv_cache_dtype: str) -> Arguments:
        q, (cache, _, table) = torch.stack(list(batch.q)), batch.caches()
        return {
            "q": q,
            "kv_cache": cache[:, :, 0],
            "block_table": table,
            "cache_seqlens": batch.key_lengths(),
            "sinks": batch.scoring.sinks,
            "head_dim_v": latent,
            "softmax_scale": batch.scoring.softmax_scale,
            "causal": batch.scoring.causal,
            "kv_cache_dtype": kv_cache_dtype,
            "out": poisoned((*q.shape[:3], latent), q.dtype),
            "softmax_lse": poisoned((len(q), q.shape[2], q.shape[1]), torch.float32),
        }

    def verify(self, a: Values, r: Values) -> None:
        cache = decoded(a.kv_cache, a.scale, a.kv_cache_dtype)
        k = gather(cache[:, :, None], a.block_table, a.cache_seqlens.tolist())
        v = [keys[..., : a.head_dim_v] for keys in k]
        batch = Batch(list(a.q), k, v, Scoring(a.softmax_scale, a.causal, sinks=a.sinks))
        batch.expected(torch.stack).check(r.out, r.softmax_lse.mT)

    def cost(self, a: Values) -> Cost:
        lengths = [(a.q.shape[1], keys) for keys in a.cache_seqlens.tolist()]
        token_bytes = a.kv_cache.shape[-1] * a.kv_cache.element_size()
        return attention_cost(a.q, a.out, token_bytes, lengths, a.causal)
