"""The platform on the CPU, which needs none of vLLM's compiled kernels."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

from infini.ops.vllm._platform import PlatformMixin

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class _Cpu(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        from infini.ops.vllm import _cpu_kernels

        _cpu_kernels.define()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        from infini.ops.vllm import _speculation

        _speculation.require_runs_on_cpu(vllm_config)
        compilation = vllm_config.compilation_config
        mode, keeps_norms_whole = compilation.mode, compilation.ir_enable_torch_wrap
        scheduler = vllm_config.scheduler_config
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        # That has turned chunked prefill off for latent attention.
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        # It has also left the GPU's mode for one that runs no graph pass, and so fuses nothing.
        if mode == CompilationMode.VLLM_COMPILE and compilation.mode != CompilationMode.NONE:
            compilation.mode, compilation.ir_enable_torch_wrap = mode, keeps_norms_whole
            compilation.compile_sizes = compilation.compile_sizes or []


class InfiniPlatform(PlatformMixin, _Cpu):
    pass
