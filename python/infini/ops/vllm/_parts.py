"""The parts that register themselves. A platform chooses attention, norms and the graph pass."""

import functools

from infini.ops.vllm import (
    _activations,
    _delta_rule,
    _dense,
    _experts,
    _latent,
    _norms,
    _quantized,
    _rotary,
    _sampling,
    _speculation,
)

_PARTS = (
    _activations,
    _delta_rule,
    _dense,
    _experts,
    _latent,
    _norms,
    _quantized,
    _rotary,
    _sampling,
    _speculation,
)


@functools.cache  # vLLM may call a plug-in more than once.
def register_all() -> None:
    for part in _PARTS:
        part.register()
