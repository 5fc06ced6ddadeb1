"""The vLLM plug-in, which vLLM finds by these two entry points. `INFINI_OPS_VLLM=1` turns it on.

While it is off, they import nothing more and change nothing.
"""

import os
from importlib import metadata

from infini.ops import _core
from infini.ops.errors import ArgumentError, UnsupportedError

__all__ = ["platform", "register"]

_SWITCH = "INFINI_OPS_VLLM"
# We subclass classes that vLLM changes between its minor versions.
_SERIES = "0.26"


def _is_on() -> bool:
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        raise ArgumentError(f"{_SWITCH} must be 0 or 1, got {value!r}")
    return value == "1"


def _device() -> str:
    """The device that vLLM would use, or "cpu" where it finds none. Raises if we cannot serve."""
    version = metadata.version("vllm")
    if not version.startswith(f"{_SERIES}."):
        raise UnsupportedError(f"{_SWITCH}=1 needs vLLM {_SERIES}, got {version}")

    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError(
            f"{_SWITCH}=1 cannot go with VLLM_BATCH_INVARIANT=1: "
            "the last bits of our results depend on the batch"
        )
    device = next((name for name, find in builtin_platform_plugins.items() if find()), "cpu")
    built = _core.built_platforms()
    if {"cpu": "cpu", "cuda": "nvidia"}.get(device) not in built:
        raise UnsupportedError(
            f"{_SWITCH}=1 needs vLLM on the CPU or on CUDA, and infiniops built for it: "
            f"vLLM is on {device}, and this build has {', '.join(built)}"
        )
    return device


def platform() -> str | None:
    """For `vllm.platform_plugins`, which drops errors. `register` raises them again."""
    return f"{__name__}._{_device()}.InfiniPlatform" if _is_on() else None


def register() -> None:
    """For `vllm.general_plugins`."""
    # On a GPU only the workers register the parts: see `_cuda.py`.
    if _is_on() and _device() == "cpu":
        from infini.ops.vllm import _parts

        _parts.register_all()
