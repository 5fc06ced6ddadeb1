"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3. A platform chooses `Backend`."""

from typing import Any, NoReturn

from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from infini.ops.errors import UnsupportedError
from infini.ops.vllm import _patches
from infini.ops.vllm._latent.backend import Backend
from infini.ops.vllm._latent.layer import Layer

__all__ = ["Backend", "register"]


class NoPrefillBackend(MLAPrefillBackend):
    """Each layer builds a second backend for prompts, which ours has no use for.

    On the CPU that is always FlashAttention's, which cannot be built there.
    """

    @staticmethod
    def get_name() -> str:
        return "NONE"

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError("on the CPU, only infiniops' latent attention takes prompts")

    run_prefill_new_tokens = run_prefill_context_chunk = _refuse


def register() -> None:
    _patches.extend([MultiHeadLatentAttentionWrapper], Layer)
    if current_platform.is_cpu():
        register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN)(NoPrefillBackend)
