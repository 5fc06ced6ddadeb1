"""Recurrent layers, which continue from a pool of states and update it in place."""

from typing import Any

from infini.ops._frameworks import Array, framework_of
from infini.ops.errors import ArgumentError
from infini.ops.functional._elementwise import cat
from infini.ops.functional._outputs import compute, full, is_known, shape_of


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


def _activation_named(activation: bool | str | None) -> str:
    if isinstance(activation, str):
        return "silu" if activation == "swish" else activation
    return "silu" if activation else "none"


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_states: Array,
    query_start_loc: Array,
    cache_indices: Array | None = None,
    has_initial_state: Array | None = None,
    activation: str | None = "silu",
) -> Array:
    """`causal_conv1d` on `[C, T]` tokens, as in vLLM. Index -1 is padding."""
    return causal_conv1d(
        *(x.T, weight, bias, conv_states),
        cu_seqlens=query_start_loc,
        state_indices=cache_indices,
        has_initial_state=has_initial_state,
        activation=_activation_named(activation),
    ).T


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Array | None = None,
    num_accepted_tokens: Array | None = None,
    query_start_loc: Array | None = None,
) -> Array:
    """`causal_conv1d` on `[T, C]` tokens, as in vLLM. Index -1 is padding, and `x` is kept."""
    return causal_conv1d(
        *(x, weight, bias, conv_state),
        cu_seqlens=query_start_loc,
        state_indices=conv_state_indices,
        num_accepted_tokens=num_accepted_tokens,
        activation=_activation_named(activation),
    )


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


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[Array, Array | None]:
    """The outputs of `[B, T, H, D]` tokens and the final fp32 states, as in FLA.

    States are `[B, Hv, Dk, Dv]`, or with `state_v_first` `[B, Hv, Dv, Dk]`. With `cu_seqlens`,
    there is one for each sequence. `initial_state` is not changed.
    """
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    for name, array in tokens.items():
        rank = 3 if name in ("g", "beta") else 4
        if len(shape_of(array)) != rank or is_known(shape_of(array)[1] != shape_of(q)[1]):
            raise ArgumentError(
                f"gated_delta_rule: {name} must have rank {rank} and the tokens of q, "
                f"got shape {list(shape_of(array))}"
            )
    sequences, length, heads, value_dim = shape_of(v)
    framework = framework_of("gated_delta_rule", q)
    if cu_seqlens is not None:
        sequences = max(len(cu_seqlens) - 1, 0)
    elif not is_known(length == 1):
        offsets = [full(q, (1,), i * length, "int64") for i in range(sequences + 1)]
        cu_seqlens = cat([framework.finish(offset) for offset in offsets])
    # The state is finished only at the end, since JAX's arrays cannot be written.
    if initial_state is None:
        state = full(q, (sequences, heads, value_dim, shape_of(q)[3]), 0, "float32")
    else:
        given = initial_state if state_v_first else initial_state.swapaxes(-1, -2)
        state = framework.empty(q, shape_of(given), "float32")
        framework.run("cast", given, state)
    q, k, v, g, beta = (x.reshape(x.shape[0] * length, *x.shape[2:]) for x in tokens.values())
    out = gated_delta_rule(
        *(q, k, v, g, beta, state),
        cu_seqlens=cu_seqlens,
        max_seqlen=length,
        scale=scale,
        use_qk_l2norm=use_qk_l2norm_in_kernel,
    )
    state = framework.finish(state)
    final_state = state if state_v_first else state.swapaxes(-1, -2)
    return out.reshape(shape_of(tokens["v"])), final_state if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, *, beta: Array, **options: Any
) -> tuple[Array, Array | None]:
    """FLA's name for few tokens. It is `chunk_gated_delta_rule`, which picks the kernel itself."""
    return chunk_gated_delta_rule(q, k, v, g, beta, **options)
