"""Attention in float64, and how far a kernel may be from it."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

# One unit in the last place for the narrow types. In fp32 the exponential magnifies the rounding
# of a score, which is itself a long sum.
_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-17}
# With fp8 queries the weights may be rounded to e4m3, and tensor cores keep few bits of a score.
_FP8_WEIGHT_TOLERANCE, _FP8_SCORE_TOLERANCE = 2**-4, 2**-10


@dataclasses.dataclass
class Expected:
    out: torch.Tensor
    # The root of the sum of the squares of each output's terms. Kernels round the weights to the
    # dtype, and those errors add up like this.
    spread: torch.Tensor
    lse: torch.Tensor
    has_fp8_queries: bool = False

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Expected":
        return Expected(
            change(self.out), change(self.spread), change(self.lse), self.has_fp8_queries
        )

    @staticmethod
    def join(parts: Sequence["Expected"], combine: Callable[..., torch.Tensor]) -> "Expected":
        fields = zip(*((part.out, part.spread, part.lse) for part in parts), strict=True)
        out, spread, lse = map(combine, fields)
        return Expected(out, spread, lse, parts[0].has_fp8_queries)

    def check(self, out: torch.Tensor, lse: torch.Tensor | None = None) -> None:
        """`lse` is laid out like `out`, without the last dimension."""
        if out.shape != self.out.shape:
            raise AssertionError(f"got {out.shape}, expected {self.out.shape}")
        allowed = _TOLERANCE[out.dtype] * (self.out.abs() + 2 * self.spread) + 2**-20
        lse_tolerance = 1e-5, 1e-4
        if self.has_fp8_queries:
            allowed += _FP8_WEIGHT_TOLERANCE * (self.out.abs() + 2 * self.spread)
            lse_tolerance = _FP8_SCORE_TOLERANCE, 8 * _FP8_SCORE_TOLERANCE
        wrong = ~((out.cpu().double() - self.out).abs() <= allowed)
        if wrong.any():
            places = wrong.nonzero()
            first, last = tuple(places[0].tolist()), tuple(places[-1].tolist())
            raise AssertionError(
                f"{len(places)} of {out.numel()} wrong, from {first} to {last}: "
                f"got {out[first].item()}, expected {self.out[first].item()}"
            )
        if lse is not None:
            rtol, atol = lse_tolerance
            torch.testing.assert_close(lse.cpu().double(), self.lse[..., 0], rtol=rtol, atol=atol)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    bias: torch.Tensor | float = 0.0,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> Expected:
    """`[..., head, token, dim]` in float64. A `bias` of -inf hides a key; `sinks` is `[head]`."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    if min(q.ndim, k.ndim) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    if sinks is not None:  # One more key, whose value is zero.
        column = sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)
        scores, v = torch.cat([scores, column], -1), torch.nn.functional.pad(v, (0, 0, 0, 1))
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(lse == -math.inf, 0)
    spread = (weights.square() @ v.square()).sqrt()
    return Expected(weights @ v, spread, lse.masked_fill(lse == -math.inf, math.inf))


def _dequantized(tokens: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    """`scale` has one element, or one for each KV head."""
    if scale is None:
        return tokens.double()
    return tokens.double() * scale.repeat_interleave(tokens.shape[1] // scale.numel())[:, None]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The options that the flash operators share, under their names."""

    softmax_scale: float | None = None
    causal: bool = False
    window_size: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    q_scale: torch.Tensor | None = None

    def attend(self, index: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Expected:
        """The result for these `[token, head, dim]` tensors as sequence `index` of a batch."""
        has_fp8_queries = q.element_size() == 1
        q, k, v = map(_dequantized, (q, k, v), (self.q_scale, self.k_scale, self.v_scale))
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        left, right = (math.inf if size < 0 else size for size in self.window_size)
        visible = (ahead >= -left) & (ahead <= (0 if self.causal else right))
        bias = torch.where(visible, 0.0, -math.inf).double()
        if (slopes := self.alibi_slopes) is not None:
            slopes = slopes[index] if slopes.ndim == 2 else slopes
            bias = bias - slopes.double()[:, None, None] * ahead.abs()
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        result = attend(
            q, k, v, scale=self.softmax_scale, bias=bias, softcap=self.softcap, sinks=self.sinks
        )
        result.has_fp8_queries = has_fp8_queries
        return result.map(lambda x: x.transpose(0, 1))
