"""Rotary position settings, and the table that `rotary_embedding` reads."""

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.settings import Settings

_KEYS_OF_EVERY_TYPE = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def rope_frequencies(config: Settings, head_dim: int, context: int) -> NDArray[np.float32]:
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
    rope.choice("partial_rotary_factor", (1,), 1)

    theta = (rope if rope.has("rope_theta") else config).number("rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        # Pairs that turn fewer than `low` times over the original context are slowed by `factor`,
        # those that turn more than `high` times are kept, and the rest are blended.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.error("high_freq_factor", f"above low_freq_factor ({low})")
        turns = rope.count("original_max_position_embeddings", context) * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    return frequencies.astype(np.float32)


def cos_sin_table(frequencies: NDArray[np.float32], positions: int) -> NDArray[np.float32]:
    """`[positions, head_dim]`: the cosines, then the sines. Angles are fp32, as in training."""
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
