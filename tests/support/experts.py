"""Random calls of `fused_experts`, and their check against float64."""

import dataclasses

import torch

from infini import ops
from infini.ops._records.experts.layer import random_experts
from infini.ops._records.experts.layer_reference import assert_layer
from infini.ops._records.product.checkpoints import Weight
from infini.ops._records.record import values_of
from tests.support.products import pack

ROUTINGS = ["uniform", "one", "half", "falling", "repeated", "sparse", "none"]


def random_ids(routing, tokens, experts, top_k):
    """`[tokens, top_k]`. In all but "repeated", a token names no expert twice."""
    merits = torch.rand(tokens, experts)
    if routing == "half":  # Of the tokens choose the last expert.
        merits[::2, -1] = 2
    elif routing == "falling":  # Each expert is chosen about half as often as the one before.
        merits = merits.log() * 2.0 ** torch.arange(experts).clamp(max=64)
    ids = merits.topk(top_k).indices.int()
    if routing == "one":
        ids[:, 0], ids[:, 1:] = experts // 2, -1
    elif routing == "repeated":
        ids[:, 1:] = ids[:, :1]
    elif routing in ("sparse", "none"):
        ids[torch.rand(ids.shape) < (0.7 if routing == "sparse" else 1)] = -1
    return ids


@dataclasses.dataclass
class Layer:
    tokens: int
    width: int = 128
    inner: int = 64
    experts: int = 4
    top_k: int = 2
    dtype: torch.dtype = torch.bfloat16
    w1: str = ""  # The kind of weights, as in `random_experts`.
    w2: str | None = None  # By default as `w1`.
    bias: torch.dtype | None = None
    routing: str = "uniform"

    def arguments(self, **more):
        """All inputs, on the CPU. A packed weight is still a `Weight`."""
        call = {
            # Packed weights are near 1, and fp16 must not overflow.
            "hidden_states": (torch.randn(self.tokens, self.width) / 2).to(self.dtype),
            "topk_weights": torch.rand(self.tokens, self.top_k) + 0.1,
            "topk_ids": random_ids(self.routing, self.tokens, self.experts, self.top_k),
        }
        kinds = self.w1, self.w1 if self.w2 is None else self.w2
        sizes = (2 * self.inner, self.width), (self.width, self.inner)
        for name, kind, (n, k) in zip(("w1", "w2"), kinds, sizes, strict=True):
            call |= random_experts(name, kind, (self.experts, n, k), self.dtype)
            if self.bias is not None:
                call[f"{name}_bias"] = (torch.randn(self.experts, n) / 4).to(self.bias)
        return call | more


def place(target, call, layout="contiguous"):
    """The arguments on the target, with an `out`."""

    def place_one(value):
        if isinstance(value, Weight):
            return pack(target, value)
        return target.input(value, layout) if torch.is_tensor(value) else value

    x = call["hidden_states"]
    placed = {name: place_one(value) for name, value in call.items()}
    return placed | {"out": target.output(x.shape, x.dtype, layout)}


def check(out, call):
    weights = {name: value for name, value in call.items() if isinstance(value, Weight)}
    assert_layer(out, values_of("fused_experts", call | {"meaning": weights}))


def run_and_check(target, call, layout="contiguous"):
    """Gives the kernels that ran."""
    placed = place(target, call, layout)
    kernels = target.run(ops.fused_experts, **placed)
    check(placed["out"], call)
    return kernels
