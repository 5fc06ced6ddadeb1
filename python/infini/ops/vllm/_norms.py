"""RMS norms. They stay operators of vLLM's IR, which its passes may fuse with an all-reduce."""

import functools
from typing import Any

from torch import Tensor
from vllm import ir
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from infini.ops import functional
from infini.ops.vllm import _patches, _report

PROVIDER = "infiniops"


def _takes_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and (weight is None or weight.ndim == 1)


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    out: Tensor = functional.rms_norm(x, weight, epsilon)
    return out


def _takes_residual(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return x.dtype == x_residual.dtype and _takes_norm(x, weight, epsilon, variance_size)


def _fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    functional.fused_add_rms_norm(x, x_residual, weight, epsilon)
    return x, x_residual


@functools.cache
def register_implementations() -> None:
    ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_takes_norm)(_rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_takes_residual, inplace=True)(
        _fused_add_rms_norm
    )


def report(config: VllmConfig) -> None:
    first = config.kernel_config.ir_op_priority.rms_norm[0]
    if first == PROVIDER:
        _report.ours("norms")
    else:
        _report.theirs("norms", f"{first} was asked for")


class _GemmaNorm:
    """vLLM's adds 1 to its weight in each call, in a kernel of its own."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        # Its callers may still need their inputs, so this is not in place.
        summed = x if residual is None else functional.add(x, residual)
        out = functional.rms_norm(summed, self.weight, self.variance_epsilon, 1.0)
        return out if residual is None else (out, summed)


def register() -> None:
    _patches.extend([GemmaRMSNorm], _GemmaNorm)
