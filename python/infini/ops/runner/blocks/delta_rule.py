"""Linear attention by the gated delta rule. In place of a cache that grows, a sequence has one
matrix for each head, and the last inputs of a short convolution over Q, K and V.

A rank holds some key heads with their value heads.
"""

from __future__ import annotations

from typing import NamedTuple

from infini import ops
from infini.ops._limits import MAX_CAUSAL_CONV_WIDTH, MAX_DELTA_RULE_HEAD_DIM, MIN_CAUSAL_CONV_WIDTH
from infini.ops.runner.blocks.config import require_silu
from infini.ops.runner.blocks.linear import Linear
from infini.ops.runner.blocks.norm import RmsNorm
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, State, StateArray
from infini.ops.runner.blocks.step import Buffers, Prefill, Step
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Array, Layout
from infini.ops.runner.devices.ranks import Share


class DeltaHeads(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @staticmethod
    def parse(config: Settings) -> DeltaHeads:
        heads = DeltaHeads(
            num_key_heads=config.count("linear_num_key_heads"),
            num_value_heads=config.count("linear_num_value_heads"),
            key_dim=config.count("linear_key_head_dim", maximum=MAX_DELTA_RULE_HEAD_DIM),
            value_dim=config.count("linear_value_head_dim", maximum=MAX_DELTA_RULE_HEAD_DIM),
            conv_width=config.count(
                "linear_conv_kernel_dim",
                minimum=MIN_CAUSAL_CONV_WIDTH,
                maximum=MAX_CAUSAL_CONV_WIDTH,
            ),
        )
        if heads.num_value_heads % heads.num_key_heads:
            raise config.error(
                "linear_num_key_heads", f"a divisor of the {heads.num_value_heads} value heads"
            )
        return heads

    @property
    def channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim


class _Activations:
    """Three buffers, with every view of them made once."""

    def __init__(self, buffers: Buffers, heads: DeltaHeads) -> None:
        num_key_heads, num_value_heads, key_dim, value_dim, _ = heads
        keys, values = num_key_heads * key_dim, num_value_heads * value_dim
        self.projected = buffers.new(heads.channels + values + 2 * num_value_heads)
        self.convolved = buffers.new(heads.channels)
        self.attended = buffers.new(values)

        def by_head(columns: Array, size: int) -> Array:
            return columns.reshape(buffers.tokens, -1, size)

        self.qkv, rest = self.projected[:, : heads.channels], self.projected[:, heads.channels :]
        self.query = by_head(self.convolved[:, :keys], key_dim)
        self.key = by_head(self.convolved[:, keys : 2 * keys], key_dim)
        self.value = by_head(self.convolved[:, 2 * keys :], value_dim)
        self.gate = by_head(rest[:, :values], value_dim)
        self.beta, self.decay = rest[:, values:-num_value_heads], rest[:, -num_value_heads:]
        self.attended_heads = by_head(self.attended, value_dim)


class DeltaRule:
    def __init__(self, scope: Scope, heads: DeltaHeads) -> None:
        require_silu(scope.config)
        scope.config.choice("output_gate_type", ("silu", "swish"), "silu")
        ranks, hidden = scope.ranks, Share.all(scope.config.count("hidden_size"))
        ranks.require_one_each(heads.num_key_heads, "key heads of the delta rule")
        group = heads.num_value_heads // heads.num_key_heads
        key_heads, value_heads, keys, values = (
            ranks.share(heads.num_key_heads, unit)
            for unit in (1, group, heads.key_dim, group * heads.value_dim)
        )
        self._ranks = ranks
        self._heads = heads._replace(num_key_heads=key_heads.size, num_value_heads=value_heads.size)

        channels = Share.side_by_side(keys, keys, values)
        projections: dict[str, Share | list[Share]] = {
            "in_proj_qkv": channels,
            "in_proj_z": values,
            "in_proj_b": value_heads,
            "in_proj_a": value_heads,
        }
        self._input = Linear(scope, hidden, projections)
        taps = Share.all(1), Share.all(heads.conv_width)
        self._conv = scope.weights.declare(
            [scope.piece("conv1d.weight", rows, *taps) for rows in channels]
        )
        self._a_log = scope.weights.declare([scope.piece("A_log", value_heads)], "float32")
        self._dt_bias = scope.weights.declare([scope.piece("dt_bias", value_heads)], "float32")
        self._norm = RmsNorm(scope / "norm", heads.value_dim)
        self._output = Linear(scope, values, {"out_proj": hidden})
        scope.keep_state(self, recurrent=True)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """The convolution's inputs, and the matrices, which are fp32 in any model."""
        heads = self._heads
        inputs = capacity.sequences, heads.conv_width - 1, heads.channels
        matrices = capacity.sequences, heads.num_value_heads, heads.value_dim, heads.key_dim
        return [StateArray(Layout(inputs, dtype)), StateArray(Layout(matrices, "float32"))]

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        x = buffers.shared(_Activations, self._heads)
        inputs, matrices = state[self]
        offsets, longest = None, 1
        if isinstance(step, Prefill):
            offsets, longest = step.query_offsets, buffers.tokens
            row = slice(step.sequence, step.sequence + 1)
            inputs, matrices = inputs[row], matrices[row]
            if step.length == buffers.tokens:  # The sequence begins here.
                ops.fill(inputs, 0, inputs)
                ops.fill(matrices, 0, matrices)

        self._input.forward(buffers.hidden, x.projected)
        ops.causal_conv1d(
            x.qkv,
            self._conv.array[:, 0],
            cu_seqlens=offsets,
            conv_state=inputs.swapaxes(1, 2),
            out=x.convolved,
        )
        ops.gated_delta_rule(
            x.query,
            x.key,
            x.value,
            x.decay,
            x.beta,
            self._a_log.array,
            self._dt_bias.array,
            cu_seqlens=offsets,
            max_seqlen=longest,
            state=matrices,
            out=x.attended_heads,
        )
        # Unlike the family's other norms, this one stores its whole weight.
        weight, eps = self._norm.weight.array, self._norm.eps
        ops.rms_norm_gated(x.attended_heads, x.gate, weight, eps, "silu", x.attended_heads)
        self._output.forward(x.attended, buffers.hidden)
        self._ranks.sum(buffers.hidden)
