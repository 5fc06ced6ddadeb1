"""The platform on NVIDIA GPUs, where all of vLLM's own kernels stay at hand."""

from typing import TYPE_CHECKING

import torch
from vllm.platforms.cuda import CudaPlatform

from infini.ops.vllm._platform import PlatformMixin

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# A step is padded to the next of these. Longer ones keep the GPU busy without a graph.
_PROMPT_GRAPH_TOKENS = (*range(32, 512, 32), *range(512, 2048 + 1, 64))


def _capture_prompts_too(config: "VllmConfig") -> None:
    """vLLM sizes its graphs for decoding, and a step with a prompt would then wait for Python."""
    compilation = config.compilation_config
    given = compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size
    if given != (None, None) or compilation.compile_sizes:
        return
    config._set_cudagraph_sizes()
    if sizes := compilation.cudagraph_capture_sizes:
        most = config.scheduler_config.max_num_batched_tokens
        sizes += [tokens for tokens in _PROMPT_GRAPH_TOKENS if sizes[-1] < tokens <= most]
        compilation.max_cudagraph_capture_size = None  # vLLM takes it from the sizes.


class InfiniPlatform(PlatformMixin, CudaPlatform):
    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        _capture_prompts_too(vllm_config)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Each worker calls this once it has its GPU, and before it builds a layer.

        Importing vLLM's layers starts CUDA, after which the first process could not fork an engine.
        """
        from infini.ops.vllm import _parts

        super().check_if_supports_dtype(dtype)
        _parts.register_all()
