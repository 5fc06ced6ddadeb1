"""The platform on NVIDIA GPUs, where all of vLLM's own kernels stay at hand."""

import torch
from vllm.platforms.cuda import CudaPlatform

from infini.ops.vllm._platform import PlatformMixin


class InfiniPlatform(PlatformMixin, CudaPlatform):
    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Each worker calls this once it has its GPU, and before it builds a layer.

        Importing vLLM's layers starts CUDA, after which the first process could not fork an engine.
        """
        from infini.ops.vllm import _parts

        super().check_if_supports_dtype(dtype)
        _parts.register_all()
