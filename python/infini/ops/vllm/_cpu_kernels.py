"""What vLLM's CPU code looks for in `torch.ops._C`, where PyPI's build has nothing."""

import functools
from collections.abc import Callable, Iterable

import torch

from infini import ops
from infini.ops import functional

_LIBRARY = torch.library.Library("_C", "FRAGMENT")

# The constructors of these activations look their kernels up, but on the CPU never call them.
_ACTIVATIONS = (
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
)


def _init_cpu_memory_env(node_ids: list[int]) -> None:
    """vLLM's would bind memory to NUMA nodes. Linux's default already prefers the local one."""


def _compute_slot_mapping(
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_size: int,
) -> None:
    requests = torch.repeat_interleave(query_start_loc.diff())
    places = positions[: len(requests)]
    pages = block_table[requests, places // block_size].long()
    slot_mapping[: len(requests)] = pages * block_size + places % block_size


def _rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    functional.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def _static_fp8_quant(
    out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor, group_shape: list[int] | None
) -> None:
    ops.scaled_quant(input, scale, None, out, None)


def _dynamic_fp8_quant(
    out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor, bound: torch.Tensor | None = None
) -> None:
    ops.scaled_quant(input, None, bound, out, scale)


def supply(name: str, kernel: Callable[..., object], changed: Iterable[str]) -> None:
    """Defines `torch.ops._C.<name>`. `changed` names the parameters that `kernel` writes."""
    _LIBRARY.define(torch.library.infer_schema(kernel, mutates_args=changed, op_name=name))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")


@functools.cache
def define() -> None:
    for name in _ACTIVATIONS:
        _LIBRARY.define(f"{name}(Tensor(a!) out, Tensor input) -> ()")
    for name, kernel, changed in (
        ("init_cpu_memory_env", _init_cpu_memory_env, ()),
        ("compute_slot_mapping_kernel_impl", _compute_slot_mapping, ("slot_mapping",)),
        ("rotary_embedding", _rotary_embedding, ("query", "key")),
        # These round weights to fp8 as a model loads.
        ("static_scaled_fp8_quant", _static_fp8_quant, ("out",)),
        ("dynamic_scaled_fp8_quant", _dynamic_fp8_quant, ("out", "scale")),
        ("dynamic_per_token_scaled_fp8_quant", _dynamic_fp8_quant, ("out", "scale")),
    ):
        supply(name, kernel, changed)
