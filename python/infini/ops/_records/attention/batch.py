"""A batch of sequences, apart from the way an operator takes it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from infini.ops._records import Arguments, Cost, Draw, Make, Values, poisoned, size_bytes
from infini.ops._records.attention.reference import Expected, Scoring
from infini.ops._records.sample import HEAD_DIM, HEADS, KV_HEADS, PAGE_SIZE

Sequences = Sequence[torch.Tensor]  # Each is `[token, head, dim]`.


def page_table(counts: Sequence[int], page: int) -> tuple[torch.Tensor, int]:
    """Shuffled pages for these numbers of keys, -1 in unused places, and how many there are."""
    used = [-(-count // page) for count in counts]
    ids = torch.randperm(sum(used) + 1, generator=torch.Generator().manual_seed(2))
    table = torch.full((len(counts), max(used) + 1), -1)
    table[torch.arange(table.shape[1]) < torch.tensor(used)[:, None]] = ids[1:]
    return table, len(ids)


def _places(pages: torch.Tensor, start: int, end: int, page: int) -> tuple[torch.Tensor, ...]:
    positions = torch.arange(start, end)
    return pages.long()[positions // page], positions % page


def scatter(
    sequences: Sequences, table: torch.Tensor, num_pages: int, page: int, rest: float = math.nan
) -> torch.Tensor:
    """A cache `[page, token, head, dim]` that holds `rest` outside the sequences."""
    cache = torch.full((num_pages, page, *sequences[0].shape[1:]), rest).to(sequences[0].dtype)
    return append(cache, table, [0] * len(table), sequences)


def append(
    cache: torch.Tensor, table: torch.Tensor, lengths: Sequence[int], new: Iterable[torch.Tensor]
) -> torch.Tensor:
    """A copy of `cache` with new tokens after those that each sequence has."""
    cache = cache.clone()
    for pages, length, tokens in zip(table, lengths, new, strict=True):
        cache[_places(pages, length, length + len(tokens), cache.shape[1])] = tokens
    return cache


def gather(cache: torch.Tensor, table: torch.Tensor, lengths: Sequence[int]) -> Sequences:
    pairs = zip(table, lengths, strict=True)
    return [cache[_places(pages, 0, length, cache.shape[1])] for pages, length in pairs]


def scoring_of(a: Values) -> Scoring:
    return Scoring(**{field.name: getattr(a, field.name) for field in dataclasses.fields(Scoring)})


@dataclasses.dataclass
class Batch:
    q: Sequences
    k: Sequences
    v: Sequences
    scoring: Scoring
    page: int | None = None
    index_dtype: torch.dtype = torch.int32
    rest: float = math.nan  # What the caches hold where no sequence has a key.

    def expected(self, combine: Callable[..., torch.Tensor] = torch.cat) -> Expected:
        sequences = enumerate(zip(self.q, self.k, self.v, strict=True))
        return Expected.join([self.scoring.attend(i, *qkv) for i, qkv in sequences], combine)

    def offsets(self, sequences: Sequences) -> torch.Tensor:
        totals = itertools.accumulate(map(len, sequences), initial=0)
        return torch.tensor(list(totals), dtype=self.index_dtype)

    def key_lengths(self) -> torch.Tensor:
        return self.offsets(self.k).diff()

    def packed(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries one after another, and an output for them."""
        q = torch.cat(list(self.q))
        return q, self.output_for(q)

    def output_for(self, q: torch.Tensor) -> torch.Tensor:
        dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
        return poisoned((*q.shape[:-1], self.v[0].shape[-1]), dtype)

    def caches(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Both caches and their block table. Without `page`, each sequence is its own page."""
        counts = [len(keys) for keys in self.k]
        if self.page:
            (table, pages), page = page_table(counts, self.page), self.page
        else:
            table, pages, page = torch.arange(len(counts))[:, None], len(counts), max(counts) + 3
        k, v = (scatter(x, table, pages, page, self.rest) for x in (self.k, self.v))
        return k, v, table.to(self.index_dtype)

    def keys(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Packed keys and values, or with `page` the caches and their block table."""
        if self.page:
            return self.caches()
        return torch.cat(list(self.k)), torch.cat(list(self.v)), None

    def options(self) -> Arguments:
        return dict(vars(self.scoring))


def sample_batch(make: Make, queries: Sequence[int], *, is_paged: bool) -> Batch:
    q = [make.values(count, HEADS, HEAD_DIM) for count in queries]
    k, v = ([make.values(count, KV_HEADS, HEAD_DIM) for count in (34, 16)] for _ in "kv")
    return Batch(q, k, v, Scoring(0.1, causal=True), PAGE_SIZE if is_paged else None, rest=0.5)


def random_batch(draw: Draw, queries: int | None = None, *, is_plain: bool = False) -> Batch:
    """`queries` is one number for all sequences, or `None` for a ragged batch.

    A plain batch has nothing that the older interfaces cannot express.
    """
    count, dtype, kv_heads = draw.size(4, 1), draw.float_dtype(), draw.size(2, 1)
    heads, dim = kv_heads * draw.size(5, 1), draw.one_of(64, 128, draw.size(256, 1))
    window = draw.one_of(-1, draw.size(200)), draw.one_of(-1, draw.size(200))
    scoring, value_dim, kv_dtype = Scoring(0.1, draw.flag(), window), dim, dtype
    if not is_plain:
        slopes = torch.linspace(0.01, 0.3, count * heads).view(count, heads)
        value_dim = draw.one_of(dim, dim, draw.size(129, 1))
        kv_dtype = draw.one_of(dtype, dtype, dtype, torch.float8_e4m3fn, torch.float8_e5m2)
        scoring = dataclasses.replace(
            scoring,
            softmax_scale=draw.one_of(None, 0.05, -0.1),
            softcap=draw.one_of(0.0, 0.0, 4.0),
            alibi_slopes=draw.one_of(None, None, slopes[-1], slopes),
            k_scale=None if kv_dtype == dtype else torch.linspace(0.5, 1.25, kv_heads),
            v_scale=None if kv_dtype == dtype else torch.tensor([1.5]),
            sinks=draw.maybe(torch.linspace(-2, 6, heads)),
        )
    query_counts = [draw.size(129) if queries is None else queries for _ in range(count)]
    key_counts = [draw.size(256) for _ in range(count)]
    # Large queries make a few keys stand out, so that a wrong one shows.
    q = [2 * draw.values((tokens, heads, dim), dtype) for tokens in query_counts]
    if kv_dtype != dtype and draw.flag():
        q = [tokens.to(kv_dtype) for tokens in q]
        scoring = dataclasses.replace(scoring, q_scale=draw.maybe(torch.linspace(1, 0.5, kv_heads)))
    k, v = (
        [draw.values((tokens, kv_heads, width), kv_dtype) for tokens in key_counts]
        for width in (dim, value_dim)
    )
    return Batch(q, k, v, scoring, draw.maybe(draw.size(64, 1)), draw.index_dtype())


def attention_cost(
    q: torch.Tensor,
    out: torch.Tensor,
    token_bytes: int,
    lengths: Iterable[tuple[int, int]],
    causal: bool,
) -> Cost:
    """`q` and `out` end in `[head, dim]`, and a token's key and value take `token_bytes`.

    `lengths` has the queries and keys of each sequence. A window is not counted.
    """
    keys_read, scores = 0, 0.0
    for queries, keys in lengths:
        keys_read += keys
        rows = min(queries, keys) if causal else queries
        scores += rows * (keys - (rows - 1) / 2 if causal else keys)
    flops = 2 * scores * q.shape[-2] * (q.shape[-1] + out.shape[-1])
    return Cost(size_bytes(q, out) + keys_read * token_bytes, flops)


def token_bytes(k: torch.Tensor, v: torch.Tensor) -> int:
    """For keys and values that end in `[head, dim]`."""
    return k.shape[-2] * (k.shape[-1] + v.shape[-1]) * k.element_size()
