"""Recurrent layers, which continue from a pool of states and update it in place."""

from infini.ops._frameworks import Array, framework_of
from infini.ops.functional._outputs import compute, shape_of


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: Array,
    *,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    activation: str = "silu",
) -> Array:
    """Convolves each channel of `[T, C]` packed tokens, and updates `conv_state` `[S, C, L]`."""
    batch = cu_seqlens, state_indices, has_initial_state, num_accepted_tokens
    out = compute("causal_conv1d", x, shape_of(x), x, weight, bias, *batch, activation, conv_state)
    framework_of("causal_conv1d", x).changed(conv_state)
    return out


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    max_seqlen: int | None = None,
    scale: float | None = None,
    use_qk_l2norm: bool = True,
) -> Array:
    """The `[T, Hv, Dv]` outputs of packed tokens. It updates `state` `[S, Hv, Dv, Dk]`.

    Without `max_seqlen`, a sequence is taken to be as long as `cu_seqlens` permits.
    """
    if max_seqlen is None:
        max_seqlen = shape_of(q)[0] if cu_seqlens is not None and shape_of(q) else 1
    out = compute(
        "gated_delta_rule",
        q,
        shape_of(v),
        *(q, k, v, g, beta, A_log, dt_bias),
        *(cu_seqlens, state_indices, has_initial_state, num_accepted_tokens),
        *(max_seqlen, scale, use_qk_l2norm, state),
    )
    framework_of("gated_delta_rule", q).changed(state)
    return out
