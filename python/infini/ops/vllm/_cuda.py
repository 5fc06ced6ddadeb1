"""The platform on NVIDIA GPUs, where all of vLLM's own kernels stay at hand."""

from vllm.platforms.cuda import CudaPlatform

from infini.ops.vllm._platform import PlatformMixin


class InfiniPlatform(PlatformMixin, CudaPlatform):
    pass
