"""Random attention problems, their float64 results, and the ways to lay out their keys."""

import dataclasses
import functools
import itertools
import math

import torch

from infini.ops._records.attention.reference import Scoring
from tests.support.cases import case_id


@dataclasses.dataclass(frozen=True)
class Problem:
    """A batch for the flash operators. `lengths` holds each sequence's queries and keys."""

    lengths: tuple
    dtype: torch.dtype = torch.float16
    heads: tuple = (4, 2)
    dim: int = 64
    value_dim: int | None = None
    page: int | None = None
    causal: bool = False
    window: tuple = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi: str | None = None  # "head" or "sequence".
    fp8: torch.dtype | None = None
    layout: str = "contiguous"
    indices: torch.dtype = torch.int32
    sink_dtype: torch.dtype | None = None
    q_scale: str | None = None  # "tensor" or "head". The queries are then fp8 too.
    latent: bool = False  # The values are the start of the keys, and share their scale.

    def __str__(self):
        lengths = "+".join(map(case_id, self.lengths[:4])) + "..." * (len(self.lengths) > 4)
        fields = dataclasses.fields(self)[1:]
        changed = {
            f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default
        }
        return f"{lengths}-{case_id(changed)}"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def out_dim(self):
        return self.dim if self.value_dim is None else self.value_dim

    @functools.cached_property
    def tensors(self):
        """The lists `q`, `k` and `v`, each sequence `[token, head, dim]`."""
        generator = torch.Generator().manual_seed(1)

        def draw(which, heads, dim, size, dtype):
            counts = [pair[which] for pair in self.lengths]
            values = size * torch.randn(sum(counts), heads, dim, generator=generator)
            return list(values.to(dtype).split(counts))

        # Large queries make a few keys stand out, so that a wrong one shows.
        q = draw(0, self.heads[0], self.dim, 2, self.fp8 if self.q_scale else self.dtype)
        k = draw(1, self.heads[1], self.dim, 1, self.fp8 or self.dtype)
        if self.latent:
            return q, k, [keys[..., : self.out_dim] for keys in k]
        return q, k, draw(1, self.heads[1], self.out_dim, 1, self.fp8 or self.dtype)

    @property
    def slopes(self):
        if self.alibi is None:
            return None
        slopes = torch.linspace(0.01, 0.3, len(self.lengths) * self.heads[0]).view(
            -1, self.heads[0]
        )
        return slopes if self.alibi == "sequence" else slopes[-1]

    @property
    def sinks(self):
        """From below a row's largest scores to above them. The second head has none."""
        if self.sink_dtype is None:
            return None
        sinks = torch.linspace(9, 1, self.heads[0])
        sinks[1:2] = -math.inf
        return sinks.to(self.sink_dtype)

    @property
    def fp8_scales(self):
        """One for each KV head for the keys, and one in all for the values."""
        if self.fp8 is None:
            return None, None
        if self.latent:
            return (torch.tensor([0.75]),) * 2
        return torch.linspace(0.5, 1.25, self.heads[1]), torch.tensor([1.5])

    @property
    def scoring(self):
        k_scale, v_scale = self.fp8_scales
        count = {None: 0, "tensor": 1, "head": self.heads[1]}[self.q_scale]
        return Scoring(
            softmax_scale=self.scale,
            causal=self.causal,
            window_size=self.window,
            softcap=self.softcap,
            alibi_slopes=self.slopes,
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=self.sinks,
            q_scale=torch.linspace(0.75, 0.4, count) if count else None,
        )

    def options(self, target):
        """The keywords that both flash operators take."""
        given = {name: x for name, x in vars(self.scoring).items() if x is not None}
        return {"softmax_scale": None} | {
            name: target.input(x, "strided") if torch.is_tensor(x) else x
            for name, x in given.items()
        }

    def offsets(self, which):
        """The running totals of queries (0) or keys (1)."""
        totals = itertools.accumulate((pair[which] for pair in self.lengths), initial=0)
        return torch.tensor(list(totals)).to(self.indices)

    def key_lengths(self):
        return torch.tensor([keys for _, keys in self.lengths]).to(self.indices)

    def attend(self, index, q, k, v):
        """The result, `[token, head, dim]`, for these tensors as sequence `index`."""
        return self.scoring.attend(index, q, k, v)

    @functools.cached_property
    def expected(self):
        return [self.attend(i, *one) for i, one in enumerate(zip(*self.tensors, strict=True))]


def nans(shape, dtype):
    return torch.full(shape, math.nan).to(dtype)


def page_table(counts, page):
    """Shuffled pages for these numbers of keys, -1 in unused places, and how many there are."""
    used = [-(-count // page) for count in counts]
    ids = torch.randperm(sum(used) + 1, generator=torch.Generator().manual_seed(2))
    table = torch.full((len(counts), max(used) + 1), -1)
    table[torch.arange(table.shape[1]) < torch.tensor(used)[:, None]] = ids[1:]
    return table, len(ids)


def scatter(sequences, table, num_pages, page):
    """A cache `[page, token, head, dim]` that is NaN outside the sequences."""
    cache = nans((num_pages, page, *sequences[0].shape[1:]), sequences[0].dtype)
    for pages, sequence in zip(table, sequences, strict=True):
        positions = torch.arange(len(sequence))
        cache[pages[positions // page], positions % page] = sequence
    return cache


def paged(problem):
    """The problem's key cache, value cache and block table."""
    table, num_pages = page_table([keys for _, keys in problem.lengths], problem.page)
    caches = (scatter(x, table, num_pages, problem.page) for x in problem.tensors[1:])
    return *caches, table.to(problem.indices)


def rows_of(values, dim, dtype):
    """`[token, 1, dim]`, with each token's vector all one number."""
    return torch.tensor(values, dtype=dtype)[:, None, None].expand(-1, 1, dim)
