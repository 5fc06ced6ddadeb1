"""The module that holds a layer's experts, and its call of `fused_experts`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

from infini import ops
from infini.ops._limits import MAX_EXPERTS
from infini.ops.vllm import _report
from infini.ops.vllm._experts.checkpoints import Found, scheme_of
from infini.ops.vllm._experts.weights import Scheme, Stack
from infini.ops.vllm._quantized.base import AMPERE_TO_HOPPER

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "silu_clamp", "swigluoai")
_SAME_FOR_GATE_AND_UP = ("g_idx", "weight_shape", "input_scale")
# Our own pool keeps twice this much between steps.
_SMALL_SCRATCH_BYTES = 128 << 20
# `fused_experts` cuts a call into chunks of this much, and its sort takes a little more.
_CHUNK_BYTES, _SORT_BYTES = 1 << 30, 16 << 20


class _Activation(NamedTuple):
    """As `act_and_mul` takes it."""

    name: str
    parameters: list[float]


def _activation(moe: FusedMoEConfig) -> _Activation:
    name, limit = moe.activation.value, moe.swiglu_limit

    def clamped(*defaults: float) -> list[float]:
        given = limit, moe.swiglu_alpha, moe.swiglu_beta
        return [usual if x is None else x for x, usual in zip(given, defaults, strict=True)]

    if name == "swigluoai":
        return _Activation(name, clamped(7, 1.702, 1))
    if name == "swigluoai_uninterleave" and limit is not None:
        return _Activation("silu_clamp", clamped(limit, 1, 0))
    if name == "silu" and limit is not None:
        return _Activation("silu_clamp", [limit])
    return _Activation(name, [])


def _why_not(layer: RoutedExperts) -> str | None:
    """Whatever form the weights have."""
    moe = layer.moe_config
    capability = current_platform.get_device_capability()
    reasons = {
        f"moe_backend={moe.moe_backend} was asked for": moe.moe_backend != "auto",
        "LoRA is on": moe.is_lora_enabled,
        "their load is balanced": moe.moe_parallel_config.enable_eplb,
        "ranks exchange tokens": moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel,
        f"their activation is {moe.activation.value}": _activation(moe).name not in _ACTIVATIONS,
        "the router weighs their input": layer.apply_router_weight_on_input,
        f"there are more than {MAX_EXPERTS}": moe.num_experts > MAX_EXPERTS,
        "a rank has none of them": moe.num_local_experts == 0,
        f"they are {layer.params_dtype}, unlike the model": layer.params_dtype != moe.in_dtype,
    }
    if capability is not None:
        reasons["ours are not tuned for fp32"] = moe.in_dtype == torch.float32
        reasons["ours are not tuned for this GPU"] = capability.to_int() not in AMPERE_TO_HOPPER
    return next((reason for reason, holds in reasons.items() if holds), None)


def _usable_scheme(layer: RoutedExperts) -> Found:
    found = _why_not(layer) or scheme_of(layer)
    if isinstance(found, str):
        return found
    moe = layer.moe_config
    inner = moe.intermediate_size_per_partition
    return found.why_not(moe.hidden_dim, inner, moe.tp_size > 1) or found


def leave_to_vllm(reason: str) -> None:
    if current_platform.is_cpu():
        raise ops.UnsupportedError(f"infiniops cannot run these experts on the CPU: {reason}")
    _report.theirs("experts", reason)


def _workspace(x: Tensor, inner: int, choices: int) -> Tensor | None:
    """Much scratch memory comes from PyTorch, where vLLM's memory profile sees it."""
    size = choices * (3 * (x.shape[1] + inner) * x.element_size() + 64)  # As docs/experts.md says.
    if size <= _SMALL_SCRATCH_BYTES or not x.is_cuda:
        return None
    return x.new_empty(min(size, _CHUNK_BYTES) + _SORT_BYTES, dtype=torch.uint8)


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, scheme: Scheme) -> None:
        super().__init__(moe)
        self.scheme = scheme
        self._activation, self._format = _activation(moe), scheme.format(moe.in_dtype)

    def maybe_roundup_sizes(self, hidden: int, inner: int, *unused: object) -> tuple[int, int]:
        return hidden, self.scheme.inner_size(inner)

    def _stacks(self) -> tuple[Stack, Stack]:
        moe = self.moe
        hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
        return (
            Stack("w13_", moe.num_local_experts, parts=2, rows=inner, k=hidden, dtype=moe.in_dtype),
            Stack("w2_", moe.num_local_experts, parts=1, rows=hidden, k=inner, dtype=moe.in_dtype),
        )

    def create_weights(self, layer: RoutedExperts, weight_loader: Any, **sizes: object) -> None:
        options = {"weight_loader": weight_loader, **self.scheme.loader_options()}
        for stack in self._stacks():
            bias = {"bias": stack.zeros(stack.n)} if self.moe.has_bias else {}
            for name, tensor in (self.scheme.parameters(stack) | bias).items():
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                set_weight_attrs(parameter, options)
                layer.register_parameter(stack.prefix + name, parameter)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for stack in self._stacks():
            self.scheme.prepare(layer, stack)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's kernels read one."""

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        """No token leaves its rank."""

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        scheme, moe, out = self.scheme, self.moe, x.new_empty(x.shape)
        ops.fused_experts(
            x,
            getattr(layer, "w13_" + scheme.weight_name),
            getattr(layer, "w2_" + scheme.weight_name),
            topk_weights.float(),
            topk_ids,
            expert_map=layer.expert_map,
            w1_bias=layer.w13_bias if moe.has_bias else None,
            w2_bias=layer.w2_bias if moe.has_bias else None,
            w1_scale=scheme.scale(layer, "w13_"),
            w2_scale=scheme.scale(layer, "w2_"),
            activation=self._activation.name,
            activation_params=self._activation.parameters,
            w1_format=self._format,
            w2_format=self._format,
            out=out,
            workspace=_workspace(x, moe.intermediate_size_per_partition, topk_ids.numel()),
        )
        return out


class InfiniRoutedExperts(RoutedExperts):
    """compressed-tensors finds this layer by the end of its name."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: FusedMoEConfig) -> Any:
        found = _usable_scheme(self)
        if isinstance(found, str):
            leave_to_vllm(found)
            return super()._get_quant_method(prefix, quant_config, moe_config)
        _report.ours(f"experts ({found.describe(moe_config.in_dtype)})")
        return ExpertsMethod(moe_config, found)

    def weight_loader(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        """What gate and up have in common is loaded once: a reload counts the elements that have
        come, and would pack the layer too early."""
        is_repeated = shard_id == "w3" and weight_name.endswith(_SAME_FOR_GATE_AND_UP)
        if is_repeated and isinstance(self.quant_method, ExpertsMethod):
            return True if return_success else None
        arguments = param, loaded_weight, weight_name, shard_id, expert_id, return_success
        return super().weight_loader(*arguments)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
