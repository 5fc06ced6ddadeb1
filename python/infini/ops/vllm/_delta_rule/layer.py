"""The layer: between its projections, a convolution, the delta rule and a gated norm."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name

from infini import ops
from infini.ops import functional
from infini.ops._limits import MAX_CAUSAL_CONV_WIDTH, MAX_DELTA_RULE_HEAD_DIM, MIN_CAUSAL_CONV_WIDTH
from infini.ops.errors import UnsupportedError
from infini.ops.vllm import _report
from infini.ops.vllm._delta_rule.metadata import Backend, Metadata, Sequences


def _why_not(layer: Any) -> str | None:
    dtype, (conv_dtype, state_dtype) = layer.model_config.dtype, layer.get_state_dtype()
    if (head_size := max(layer.head_k_dim, layer.head_v_dim)) > MAX_DELTA_RULE_HEAD_DIM:
        return f"heads of {head_size}"
    if not MIN_CAUSAL_CONV_WIDTH <= layer.conv_kernel_size <= MAX_CAUSAL_CONV_WIDTH:
        return f"a convolution of width {layer.conv_kernel_size}"
    if layer.activation not in ("silu", "swish"):
        return f"the activation {layer.activation}"
    if conv_dtype != dtype:
        return f"a {conv_dtype} convolution state for {dtype}"
    if state_dtype not in (dtype, torch.float32):
        return f"a {state_dtype} state for {dtype}"
    return None


def _refuse_what_needs_a_gpu(layer: Any) -> None:
    copies_drafts_states = layer.num_spec and layer.cache_config.mamba_cache_mode == "align"
    if copies_drafts_states and current_platform.is_cpu():  # vLLM does that in Triton.
        raise UnsupportedError(
            "speculative decoding with prefix caching needs a GPU for a hybrid model: "
            "turn one of them off"
        )


class Layer(QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _refuse_what_needs_a_gpu(self)
        reason = _why_not(self)
        self._is_ours = reason is None
        if reason is None:
            _report.ours("delta rule")
        elif current_platform.is_cpu():
            raise UnsupportedError(f"infiniops has no delta rule with {reason}")
        else:
            _report.theirs("delta rule", reason)

    def get_attn_backend(self) -> Any:
        return Backend if self._is_ours else super().get_attn_backend()

    def forward(self, hidden_states: Tensor) -> Any:
        if not self._is_ours:
            return super().forward(hidden_states)

        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:  # Qwen3-Next has these side by side for each key head.
            *parts, gate, beta, decay = self.fix_query_key_value_ordering(qkvz, ba)
            qkv = torch.cat([part.flatten(1) for part in parts], dim=1)
        else:
            channels = self.conv_dim // self.tp_size
            qkv, gate = qkvz[:, :channels], qkvz[:, channels:].unflatten(1, (-1, self.head_v_dim))
            beta, decay = self.split_ba(ba)

        out = gate.new_empty(gate.shape)
        # vLLM cuts its graph at this operator, which calls `_forward_core`.
        name = _encode_layer_name(self.prefix)
        torch.ops.vllm.qwen_gdn_attention_core(qkv, beta, decay, out, name)
        norm = self.norm
        out = functional.rms_norm_gated(out, gate, norm.weight, norm.eps, norm.activation)
        return self.out_proj(out.flatten(1))[0]

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self._is_ours:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        by_layer = get_forward_context().attn_metadata
        if by_layer is None:  # vLLM is measuring memory.
            core_attn_out.zero_()
            return

        batch: Metadata = by_layer[self.prefix]
        plain = batch.plain
        if plain.max_seqlen == 1 and len(core_attn_out) == len(plain.state_indices):
            plain = plain._replace(cu_seqlens=None)  # That has leaner kernels.
        self._mix(plain, mixed_qkv, b, a, core_attn_out)
        if batch.speculating is not None:
            # Each call gives zeros for the other's sequences.
            out = core_attn_out[: batch.speculating_rows]
            speculated = torch.empty_like(out)
            self._mix(batch.speculating, mixed_qkv, b, a, speculated)
            ops.add(out, speculated, out)

    def _mix(
        self, sequences: Sequences, qkv: Tensor, beta: Tensor, decay: Tensor, out: Tensor
    ) -> None:
        """Advances the states of `sequences`, which are within the rows that `out` has."""
        rows = len(out)
        conv_state, state = self.kv_cache
        states = sequences.state_indices
        convolved = qkv.new_empty(rows, qkv.shape[1])
        ops.causal_conv1d(
            qkv[:rows],
            self.conv1d.weight[:, 0],
            self.conv1d.bias,
            sequences.cu_seqlens,
            states if states.ndim == 1 else states[:, 0],
            sequences.has_initial_state,
            sequences.num_accepted_tokens,
            conv_state=conv_state if is_conv_state_dim_first() else conv_state.mT,
            out=convolved,
        )
        keys = self.key_dim // self.tp_size
        query, key = convolved[:, : 2 * keys].view(rows, 2, -1, self.head_k_dim).unbind(1)
        ops.gated_delta_rule(
            query,
            key,
            convolved[:, 2 * keys :].view(out.shape),
            decay[:rows],
            beta[:rows],
            self.A_log,
            self.dt_bias,
            *sequences,
            state=state,
            out=out,
        )
