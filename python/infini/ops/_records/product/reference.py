"""The float64 reference for matrix products."""

import torch

from infini.ops._records import assert_close


def assert_product(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    addend: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> None:
    """`out` is `alpha * a @ b + beta * addend`, summed in fp32 and rounded once."""
    # Small ones go to the CPU, since racecheck takes seconds over each of cuBLAS's fp64 products.
    if out.numel() * a.shape[-1] < 2**28:
        out, a, b = out.cpu(), a.cpu(), b.cpu()
    a, b = a.double(), b.double()
    expected = alpha * (a @ b)
    # The rounding errors of an fp32 sum grow with the size of its partial sums, whatever cancels.
    partial_sums = abs(alpha) * (a.square() @ b.square()).sqrt()
    if addend is not None and beta != 0:
        expected = expected + beta * addend.double().to(a.device)
        partial_sums = partial_sums + (beta * addend.double().to(a.device)).abs()
    slack = 2**-24 * (4 + 2 * a.shape[-1] ** 0.5) * partial_sums
    error = out.double() - expected
    # Whatever exceeds that slack must pass as the final rounding.
    assert_close(out, expected + error.clamp(-slack, slack).nan_to_num())
