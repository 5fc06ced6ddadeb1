"""What stands in for the functions of a recurrent layer: its causal convolution and the delta rule.

Each takes the stock function's arguments, and declines by returning `None`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from infini.ops._frameworks.torch import TORCH
from infini.ops._limits import MAX_CAUSAL_CONV_WIDTH, MAX_DELTA_RULE_HEAD_DIM, MIN_CAUSAL_CONV_WIDTH
from infini.ops.torch import wants_gradient
from infini.ops.transformers._attention import unknown_option
from infini.ops.transformers._operands import are_supported

_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu"}


def _understands(options: Mapping[str, Any]) -> bool:
    # Other packages' kernels, which `transformers` may be using, keep packed sequences apart.
    return options.get("seq_idx") is None and not unknown_option(options)


def _offsets(like: Tensor, batch: int, length: int) -> Tensor | None:
    if length == 1:
        return None
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=like.device)


def _can_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: object) -> bool:
    return (
        are_supported(x, weight, bias)
        and not wants_gradient((x, weight, bias))
        and activation in _ACTIVATIONS
        and MIN_CAUSAL_CONV_WIDTH <= weight.shape[-1] <= MAX_CAUSAL_CONV_WIDTH
        and x.shape[-1] > 0
    )


def _convolve(
    x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """`x` and the result are `[batch, channels, tokens]`."""
    batch, channels, length = x.shape
    rows = x.transpose(1, 2).reshape(-1, channels)
    out = rows.new_empty(rows.shape)
    sequences = _offsets(x, batch, length), None, None, None
    TORCH.run(
        "causal_conv1d", rows, weight, bias, *sequences, _ACTIVATIONS[activation], history, out
    )
    return out.view(batch, length, channels).transpose(1, 2)


def convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor | None:
    if not (_understands(options) and _can_convolve(hidden_states, weight, bias, activation)):
        return None
    batch, channels, _ = hidden_states.shape
    history = hidden_states.new_zeros(batch, weight.shape[-1] - 1, channels).transpose(1, 2)
    return _convolve(hidden_states, history, weight, bias, activation)


def convolution_step(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor | None:
    if not (_understands(options) and _can_convolve(hidden_states, weight, bias, activation)):
        return None
    batch, channels, length = hidden_states.shape
    if length != 1 or conv_state.shape != (batch, channels, weight.shape[-1]):
        return None
    if not are_supported(hidden_states, conv_state) or wants_gradient([conv_state]):
        return None
    # The cache keeps one input more than the next token needs.
    conv_state[..., 0] = conv_state[..., 1]
    return _convolve(hidden_states, conv_state[..., 1:], weight, bias, activation)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *others: Any,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """Of `[batch, tokens, heads, dim]`. Its states are `[batch, heads, key dim, value dim]`."""
    batch, length, heads, value_dim = value.shape
    key_dim, operands = key.shape[-1], (query, key, value, g, beta)
    if (
        others
        or not _understands(options)
        or not are_supported(query, key, value)
        or not (are_supported(g) and are_supported(beta))
        or wants_gradient((*operands, initial_state))
        or max(key_dim, value_dim) > MAX_DELTA_RULE_HEAD_DIM
        or length == 0
    ):
        return None
    # The cache takes on the strides of the first state, so later copies transpose nothing.
    state = value.new_empty(batch, heads, value_dim, key_dim, dtype=torch.float32)
    if initial_state is None:
        state.zero_()
    else:
        state.copy_(initial_state.mT)
    out = value.new_empty(batch * length, heads, value_dim)
    rows = [x.flatten(0, 1) for x in operands]
    sequences = _offsets(value, batch, length), None, None, None, length
    normalizes = bool(use_qk_l2norm_in_kernel)
    TORCH.run("gated_delta_rule", *rows, None, None, *sequences, None, normalizes, state, out)
    return out.view(value.shape), state.mT if output_final_state else None
