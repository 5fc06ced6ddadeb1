"""Rotary position embedding: its settings, and the table of angles that attention reads."""

import math

import numpy as np
from numpy.typing import NDArray

from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, StateArray
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.arrays import Layout

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_KEYS_OF_EVERY_TYPE = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "by_pair": {"factors"},  # How GGUF stores Llama 3's.
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", _ORIGINAL_CONTEXT}
    | {"attention_factor", "mscale", "mscale_all_dim"},
}
# They deal the pairs to a token's three coordinates, which in text are all its position.
_MULTI_AXIS_KEYS = {"mrope_section", "mrope_interleaved"}


class Rope:
    """One table, shared by the layers that rotate alike.

    Only for a family that is `partial` may `partial_rotary_factor` leave the end of each head
    unturned, and only for one that is `multi_axis` may the settings have M-RoPE's keys.
    """

    def __init__(
        self, scope: Scope, head_dim: int, *, partial: bool = False, multi_axis: bool = False
    ) -> None:
        config, rope = scope.config, _rope_settings(scope.config)
        config.require(rope_interleaved=False)
        kind = _kind(rope)
        known = _KEYS_OF_EVERY_TYPE | _KEYS_BY_TYPE[kind]
        for key in sorted(rope.values.keys() - known - (_MULTI_AXIS_KEYS if multi_axis else set())):
            if rope.has(key):
                raise rope.error(key, f"absent when the rope type is {kind}")
        if not partial:
            config.require(partial_rotary_factor=1)
            rope.require(partial_rotary_factor=1)

        self._frequencies = _frequencies(config, rope, _rotary_dim(config, rope, head_dim))
        self._amplitude = 1.0
        self.score_factor = 1.0  # What DeepSeek multiplies the scale of its scores by.
        if kind == "yarn":
            self._amplitude, self.score_factor = _yarn_scales(config, rope)
        scope.keep_state(self)

    def state(self, capacity: Capacity, dtype: str) -> list[StateArray]:
        """For each position the cosines, then the sines. Angles are fp32, as in training."""

        def table() -> NDArray[np.float32]:
            angles = np.outer(np.arange(capacity.positions, dtype=np.float32), self._frequencies)
            cos_sin: NDArray[np.float32] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
            cos_sin *= self._amplitude
            return cos_sin

        shape = capacity.positions, 2 * len(self._frequencies)
        return [StateArray(Layout(shape, "float32"), initial=table)]


def stretched_context(config: Settings) -> int:
    """The context that YaRN gives, or 0. People turn it on and leave the config's own as it was."""
    rope = _rope_settings(config)
    if _kind(rope) != "yarn":
        return 0
    return min(int(_original_context(config, rope) * _yarn_factor(config, rope)), 2**31 - 1)


def _rope_settings(config: Settings) -> Settings:
    """Before transformers 5 they were `rope_theta` and `rope_scaling`; since, `rope_parameters`."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    return config.section(key)


def _kind(rope: Settings) -> str:
    key = "rope_type" if rope.has("rope_type") else "type"
    return rope.choice(key, (*_KEYS_BY_TYPE,), "default")


def _rotary_dim(config: Settings, rope: Settings, head_dim: int) -> int:
    key = "partial_rotary_factor"
    settings = rope if rope.has(key) else config
    dim = int(head_dim * settings.number(key, 1))
    if dim % 2 or not 0 < dim <= head_dim:
        raise settings.error(key, f"an even part of a head of {head_dim}")
    return dim


def _frequencies(config: Settings, rope: Settings, dim: int) -> NDArray[np.float32]:
    """Radians per position for each pair of a head."""
    kind = _kind(rope)
    theta_settings = rope if rope.has("rope_theta") else config
    theta = theta_settings.number("rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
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
    elif kind == "yarn":
        if theta <= 1:
            raise theta_settings.error("rope_theta", "above 1 for YaRN")
        slowed = _yarn_ramp(rope, dim, theta, _original_context(config, rope))
        frequencies *= 1 - slowed + slowed / _yarn_factor(config, rope)
    return frequencies.astype(np.float32)


def _yarn_ramp(rope: Settings, dim: int, theta: float, context: int) -> NDArray[np.float64]:
    """How much each pair is slowed. It rises with the pair's index, from 0 at the one that turns
    `beta_fast` times over the original context to 1 at the one that turns `beta_slow` times."""

    def pair_that_turns(key: str, default: int) -> float:
        turns = rope.number(key, 0, zero=True) or default
        return dim / 2 * (math.log(context / (2 * math.pi)) - math.log(turns)) / math.log(theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.with_defaults({"truncate": True}).flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    pairs = np.arange(dim // 2, dtype=np.float64)
    return np.clip((pairs - first) / (last - first or 0.001), 0, 1)


def _yarn_scales(config: Settings, rope: Settings) -> tuple[float, float]:
    """The factor of the cosines and sines, and DeepSeek's of the scores."""

    def growth(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(_yarn_factor(config, rope), 1))

    mscale, all_dim = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    amplitude = growth(mscale) / growth(all_dim) if mscale and all_dim else growth(1)
    return rope.number("attention_factor", amplitude), growth(all_dim) ** 2


def _yarn_factor(config: Settings, rope: Settings) -> float:
    implied = config.count("max_position_embeddings") / _original_context(config, rope)
    return rope.number("factor", implied)


def _original_context(config: Settings, rope: Settings) -> int:
    """The context before it was extended. As in transformers, the config's top level wins."""
    settings = config if config.has(_ORIGINAL_CONTEXT) else rope
    return settings.count(_ORIGINAL_CONTEXT, config.count("max_position_embeddings"))
