"""The float64 references for matrix products."""

import math
from collections.abc import Iterator, Sequence

import torch

from infini.ops._records import assert_close, assert_same_bits

SCALE_BLOCK = 128


def assert_product(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    addend: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    term_error: float = 0.0,
    b_magnitudes: torch.Tensor | None = None,
) -> None:
    """`out` is `alpha * a @ b + beta * addend`, summed in fp32 and rounded once.

    `term_error` is a further error that the sum may have, relative to its terms. For that,
    `b_magnitudes` stand in for values of `b` that are themselves sums which may cancel.
    """
    # Small ones go to the CPU, since racecheck takes seconds over each of cuBLAS's fp64 products.
    if out.numel() * a.shape[-1] < 2**28:
        out = out.cpu()
    a, b = a.to(out.device).double(), b.to(out.device).double()
    expected = alpha * (a @ b)
    # The rounding errors of an fp32 sum grow with the size of its partial sums, whatever cancels.
    sizes = b if b_magnitudes is None else b_magnitudes.to(b)
    partial_sums = abs(alpha) * (a.square() @ sizes.square()).sqrt()
    if addend is not None and beta != 0:
        expected = expected + beta * addend.double().to(a.device)
        partial_sums = partial_sums + (beta * addend.double().to(a.device)).abs()
    assert_sums(out, expected, partial_sums, a.shape[-1], term_error)


def assert_sums(
    out: torch.Tensor,
    expected: torch.Tensor,
    partial_sums: torch.Tensor,
    terms: int,
    term_error: float = 0.0,
) -> None:
    """`out` is `expected`, but for the errors of fp32 sums of that size and one rounding."""
    slack = (2**-24 * (4 + 2 * terms**0.5) + term_error) * partial_sums
    error = out.double() - expected
    # Whatever exceeds that slack must pass as the final rounding.
    assert_close(out, expected + error.clamp(-slack, slack).nan_to_num())


def truncation_error(k: int) -> float:
    """The `term_error` of `k` terms on tensor cores, which truncate each partial sum."""
    return 2**-26 * k


def assert_same_weights(out: torch.Tensor, exact: torch.Tensor) -> None:
    """`out` is `exact` rounded to fp32 and then to its dtype. A NaN may have any bits."""
    out, expected = out.cpu(), exact.float().to(out.dtype)
    out, expected = (x.masked_fill(x.isnan(), math.nan) for x in (out, expected))
    assert_same_bits(out, expected)


def scaled(factor: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """An 8-bit matrix times its scales: one for all, for each line, or for each block of 128."""
    scale = scale.double().reshape(1, 1) if scale.numel() == 1 else scale.double()
    for dim, size in enumerate(factor.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, size)
    return factor.double() * scale


def row_groups(offs: torch.Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert, and its rows."""
    ends: list[int] = offs.tolist()
    return enumerate(map(slice, [0, *ends], ends))


def gated(rows: torch.Tensor, activation: str, parameters: Sequence[float] = ()) -> torch.Tensor:
    """`act_and_mul`, from `[..., 2 d]` to `[..., d]`."""
    rows = rows.double()
    is_interleaved = activation == "swigluoai"
    gate, up = (rows[..., 0::2], rows[..., 1::2]) if is_interleaved else rows.tensor_split(2, -1)
    if activation == "gelu":
        return gate * torch.erfc(-gate / math.sqrt(2)) / 2 * up
    if activation == "gelu_tanh":
        return gate * torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
    defaults = (7, 1.702, 1) if is_interleaved else (math.inf, 1, 0)
    limit, alpha, beta = list(parameters) + list(defaults[len(parameters) :])
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)
