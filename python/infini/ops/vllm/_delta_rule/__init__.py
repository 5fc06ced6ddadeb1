"""The gated delta rule of Qwen3.5 and Qwen3-Next, on vLLM's own states."""

from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from infini.ops.vllm import _patches
from infini.ops.vllm._delta_rule.layer import Layer


def register() -> None:
    _patches.extend([QwenGatedDeltaNetAttention], Layer)
