"""The rules of `_fusion.py` for what comes just before and just after a product."""

import operator
from typing import Any

import torch

from infini.ops.vllm._graph import (
    call_that_wrote,
    insert,
    is_call,
    norm_that_wrote,
    only_user,
    retarget,
)

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _activation(gate: Any) -> dict[str, Any] | None:
    """How a fused operator is told to apply `gate`, if that is one."""
    if is_call(gate, "silu_and_mul"):
        name = "silu"
    elif is_call(gate, "gelu_and_mul"):
        name = _GELUS[gate.kwargs.get("approximate", "none")]
    elif is_call(gate, "act_and_mul"):
        name = gate.kwargs["activation"]
    else:
        return None
    return {"activation": name, "activation_params": gate.kwargs.get("activation_params", [])}


def gate_the_product(gate: Any) -> None:
    """`linear` and `silu_and_mul`, or `quantized_linear` and any gate."""
    if not (activation := _activation(gate)):
        return
    input, out = gate.kwargs["input"], gate.kwargs["out"]
    if (dense := call_that_wrote(input, "linear")) and activation["activation"] == "silu":
        retarget(gate, torch.ops.infini.linear_silu_and_mul.default, {**dense.kwargs, "out": out})
    elif (packed := call_that_wrote(input, "quantized_linear")) and not packed.kwargs["activation"]:
        retarget(gate, packed.args[0], {**packed.kwargs, **activation, "out": out})


def _quantizes_by_rows(node: Any) -> bool:
    """Whether `node` is a `scaled_quant` that computes no scale over several rows."""
    if not is_call(node, "scaled_quant"):
        return False
    input, scales = node.kwargs["input"], node.kwargs["scale_out"]
    return scales is None or scales.meta["val"].ndim == input.meta["val"].ndim


def quantize_in_the_gate(quant: Any) -> None:
    """A gate and `scaled_quant`."""
    if not _quantizes_by_rows(quant):
        return
    gated = quant.kwargs["input"]
    if gated.target is not operator.getitem or not only_user(gated):
        return
    if activation := _activation(gate := gated.args[0]):
        arguments = {**quant.kwargs, **activation, "input": gate.kwargs["input"]}
        retarget(quant, torch.ops.infini.act_and_mul_quant.with_use_ue8m0, arguments)


def quantize_in_the_norm(quant: Any) -> None:
    """A norm, with or without a residual, and `scaled_quant`.

    The new call is not wrapped, and adds to a clone of the residual. vLLM lowers its own norms to
    that form, and then removes each clone whose source nothing else needs.
    """
    if not _quantizes_by_rows(quant) or not (norm := norm_that_wrote(quant.kwargs["input"])):
        return
    if any(reader < quant for item in norm.sums for reader in item.users):
        return
    named = quant.kwargs
    residual: Any = norm.residual and insert(quant, torch.ops.aten.clone.default, norm.residual)
    insert(
        quant,
        torch.ops.infini.rms_norm_quant.with_use_ue8m0,
        *(norm.input, residual, norm.weight, named["scale"], named["scale_ub"], norm.eps),
        *(norm.weight_bias, named["use_ue8m0"], named["out"], named["scale_out"]),
    )
    for item in norm.sums:
        item.replace_all_uses_with(residual)
    for item in quant.users:
        item.replace_all_uses_with(named["out" if item.args[1] == 1 else "scale_out"])
