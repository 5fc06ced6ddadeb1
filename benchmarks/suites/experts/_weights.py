"""Random weights of an expert layer, in each format that is timed."""

from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.suites.product.packed import GROUP_SIZE, INT4, gptq_words
from infini.ops import functional
from infini.ops._records.product.reference import SCALE_BLOCK

MXFP4_GROUP_SIZE = 32


class Model(NamedTuple):
    name: str
    hidden: int
    inner: int
    experts: int
    top_k: int


class Weights(NamedTuple):
    """`w1` or `w2`. A packed one also keeps the codes and scales that it was made of."""

    values: Tensor
    k: int
    scales: Tensor | None = None
    format: str = ""
    codes: Tensor | None = None

    def clone(self) -> "Weights":
        return self._replace(values=self.values.clone())

    def of_expert(self, expert: int) -> Tensor:
        """In fp32."""
        values = self.values[expert]
        if self.format:
            return torch.as_tensor(functional.dequantize(values, format=self.format, k=self.k))
        if self.scales is None:
            return values.float()
        scales = self.scales[expert].repeat_interleave(SCALE_BLOCK, 0)[: len(values)]
        return values.float() * scales.repeat_interleave(SCALE_BLOCK, 1)[:, : self.k]


class Routed(NamedTuple):
    """The inputs of one call."""

    tokens: Tensor
    w1: Weights
    w2: Weights
    weights: Tensor
    ids: Tensor


def random_weights(bench: Bench, kind: str, experts: int, n: int, k: int) -> Weights:
    """Each has a deviation of about `k ** -0.5`."""

    def uniform(*shape: int) -> Tensor:
        return (torch.rand(experts, *shape, device=bench.device) + 0.5).mul(k**-0.5)

    if kind == "bf16":
        return Weights(bench.randn(experts, n, k).mul_(k**-0.5), k)
    if kind == "fp8":
        values = bench.randn(experts, n, k).to(torch.float8_e4m3fn)
        return Weights(values, k, uniform(-(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)))
    codes = torch.randint(16, (experts, n, k), dtype=torch.uint8, device=bench.device)
    if kind == "int4":
        scales = (uniform(n, -(-k // GROUP_SIZE)) / 4).bfloat16()
        words = torch.stack([gptq_words(of_expert) for of_expert in codes])
        packed = functional.pack_weight(words, scales.mT, source="gptq", format=INT4, k=k)
        return Weights(packed, k, scales, INT4, codes)
    exponents = (uniform(n, k // MXFP4_GROUP_SIZE) / 3).log2().round()
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    packed = functional.pack_weight(
        pairs, (exponents + 127).to(torch.uint8), source="plain", format=kind, k=k
    )
    return Weights(packed, k, exponents.exp2().bfloat16(), kind, codes)
