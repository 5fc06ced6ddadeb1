"""What both of our platforms add to vLLM's.

vLLM imports this while it is itself half imported, so the methods import what they need.
"""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.platforms.interface import Platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _keep_cache_writes_in_graphs(config: "VllmConfig") -> None:
    """By default vLLM cuts its graph before a cache write, which could then not be fused."""
    from vllm.config import CompilationMode

    compilation = config.compilation_config
    if compilation.mode == CompilationMode.VLLM_COMPILE and compilation.splitting_ops is None:
        compilation.splitting_ops = [
            *compilation._attention_ops,
            "vllm::unified_mla_kv_cache_update",
        ]


class PlatformMixin(Platform):
    additional_env_vars: Any = ["INFINI_OPS_VLLM"]  # noqa: RUF012  (Ray's workers get these.)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        # These look for vLLM's own kernels, and `_fusion.py` does their work for ours.
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = bool(passes.fuse_norm_quant)
        passes.fuse_act_quant = bool(passes.fuse_act_quant)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        _keep_cache_writes_in_graphs(vllm_config)
        # This is part of the key of vLLM's compile cache, and the graph pass is not.
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config["infiniops"] = _source_digest()

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Each worker calls this once its model is loaded, and before it captures a graph."""
        from infini.ops.vllm import _norms, _report

        super().update_block_size_for_backend(vllm_config)
        # vLLM captures thousands of graphs, and replays one at a time.
        os.environ["INFINI_OPS_SERIAL_GRAPHS"] = "1"
        _norms.report(vllm_config)
        _report.log()

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "infini.ops.vllm._fusion.PassManager"

    @classmethod
    def import_ir_kernels(cls) -> None:
        from infini.ops.vllm import _norms

        super().import_ir_kernels()
        _norms.register_implementations()

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from infini.ops.vllm import _norms

        priority = super().get_default_ir_op_priority(vllm_config)
        priority.rms_norm.insert(0, _norms.PROVIDER)
        priority.fused_add_rms_norm.insert(0, _norms.PROVIDER)
        return priority

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from infini.ops.errors import UnsupportedError
        from infini.ops.vllm import _attention, _latent, _report

        is_latent = attn_selector_config.use_mla
        backend: Any = _latent.Backend if is_latent else _attention.Backend
        part = "latent attention" if is_latent else "attention"
        reasons = backend.validate_configuration(
            device_capability=cls.get_device_capability(), **attn_selector_config._asdict()
        )
        if selected_backend is not None:
            reasons = [f"{selected_backend.name} was asked for"]
        if not reasons:
            _report.ours(part, "cache writes")
            return ".".join(backend.full_cls_name())
        if cls.device_type == "cpu":
            raise UnsupportedError(f"infiniops has no such {part}: {', '.join(reasons)}")
        _report.theirs(part, ", ".join(reasons))
        path: str = super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return path
