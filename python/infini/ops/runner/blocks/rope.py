"""Rotary position embedding: its settings, and the table of angles that attention reads."""

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, StateArray
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Layout

_KEYS_OF_EVERY_TYPE = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "by_pair": {"factors"},  # How GGUF stores Llama 3's.
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class Rope:
    """One table, shared by the layers that rotate alike."""

    def __init__(self, scope: Scope, head_dim: int) -> None:
        scope.config.require(partial_rotary_factor=1, rope_interleaved=False)
        self._frequencies = _frequencies(scope.config, head_dim)
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """`[positions, head_dim]`: the cosines, then the sines. Angles are fp32, as in training."""

        def table() -> NDArray[np.float32]:
            angles = np.outer(np.arange(capacity.positions, dtype=np.float32), self._frequencies)
            return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

        shape = capacity.positions, 2 * len(self._frequencies)
        return [StateArray(Layout(shape, "float32"), initial=table)]


def _frequencies(config: Settings, head_dim: int) -> NDArray[np.float32]:
    """Radians per position for each pair of a head.

    Before transformers 5 the settings were `rope_theta` and `rope_scaling`; since, they are
    `rope_parameters`.
    """
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    kind = rope.choice(
        "rope_type" if rope.has("rope_type") else "type", (*_KEYS_BY_TYPE,), "default"
    )
    for key in sorted(rope.values.keys() - _KEYS_OF_EVERY_TYPE - _KEYS_BY_TYPE[kind]):
        if rope.has(key):
            raise rope.error(key, f"absent when the rope type is {kind}")
    rope.require(partial_rotary_factor=1)

    theta = (rope if rope.has("rope_theta") else config).number("rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "by_pair":
        factors = rope.numbers("factors", len(frequencies))
        if not all(0 < factor < 2**127 for factor in factors):
            raise rope.error("factors", "finite and above 0")
        frequencies /= factors
    elif kind == "llama3":
        # Pairs that turn fewer than `low` times over the original context are slowed by `factor`,
        # those that turn more than `high` times are kept, and the rest are blended.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.error("high_freq_factor", f"above low_freq_factor ({low})")
        turns = _original_context(config, rope) * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    return frequencies.astype(np.float32)


def _original_context(config: Settings, rope: Settings) -> int:
    """The context before it was extended. As in transformers, the config's top level wins."""
    key = "original_max_position_embeddings"
    return (config if config.has(key) else rope).count(key, config.count("max_position_embeddings"))
