"""Single layers of experts, built and loaded by vLLM with no engine around them.

Ranks run one after the other, and their outputs are added here.
"""

from dataclasses import dataclass, field
from unittest import mock

import torch

from infini.ops._records.experts.routing import grouped_merits, routing
from tests.plugin.engine import DTYPE, ON_GPU

EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 12, 3, 384, 256, 37
_DEVICE = "cuda" if ON_GPU else "cpu"
_MATRICES = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}


def floats(n, k):
    weight = (torch.randn(n, k) / 16).bfloat16()
    return {"weight": weight}, weight.float()


@dataclass
class Case:
    config: dict | None = None  # A checkpoint's `quantization_config`.
    encode: object = floats  # Gives an `[n, k]` module's tensors, and their value.
    options: dict = field(default_factory=dict)  # Of vLLM's `FusedMoE`.
    ranks: int = 1
    parallel_experts: bool = False
    has_score_bias: bool = False
    has_shared: bool = False
    fp8_products: bool = False  # As on Hopper.
    backend: str = "auto"
    tokens: int = TOKENS


def _quantization(config):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if config is None:
        return None
    name = {"gptq": "auto_gptq", "awq": "auto_awq"}.get(method := config["quant_method"], method)
    return get_quantization_config(name).from_config(dict(config))


def _run_rank(case, rank, tensors, x, logits, **options):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import fused_moe

    from infini.ops.vllm._experts import checkpoints

    config = VllmConfig()
    config.parallel_config.enable_expert_parallel = case.parallel_experts
    config.kernel_config.moe_backend = case.backend
    with (
        set_current_vllm_config(config),
        torch.device(_DEVICE),
        mock.patch.object(fused_moe.config, "get_tensor_model_parallel_rank", lambda: rank),
        mock.patch.object(checkpoints, "multiplies_fp8", lambda: case.fp8_products),
    ):
        layer = fused_moe.FusedMoE(
            *(EXPERTS, TOP_K, HIDDEN, INNER),
            params_dtype=x.dtype,
            quant_config=_quantization(case.config),
            tp_size=case.ranks,
            dp_size=1,
            pcp_size=1,
            prefix="mlp.experts",
            reduce_results=False,
            **case.options | options,
        )
    list(layer.load_weights(tensors.items()))
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    with set_forward_context(None, config):
        return layer(x.to(_DEVICE), logits.to(_DEVICE)).double().cpu()


def _choices(logits, bias, options):
    is_sigmoid = options.get("scoring_func") == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(-1)
    merits = scores if bias is None else scores + bias
    if options.get("use_grouped_topk"):
        merits = grouped_merits(merits, options["num_expert_group"], options["topk_group"])
    factor = options.get("routed_scaling_factor", 1.0)
    return routing(scores, merits, TOP_K, options.get("renormalize", True), factor)


def _gated(gate, up, options):
    if options.get("activation") == "gelu_pytorch_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    limit = options.get("swiglu_limit", torch.inf)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    alpha, beta = options.get("swiglu_alpha", 1), options.get("swiglu_beta", 0)
    return gate * (alpha * gate).sigmoid() * (up + beta)


def _expected(x, values, weights, ids, options):
    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, places = torch.where(ids == expert)
        gate, up, down = (values[f"{expert}.{name}_proj"].double() for name in _MATRICES)
        rows = _gated(x[tokens] @ gate.T, x[tokens] @ up.T, options) @ down.T
        out[tokens] += weights[tokens, places, None] * rows
    return out


def _error_of(case):
    """That of the worst token, relative to its expected row."""
    torch.manual_seed(0)
    tensors, values = {}, {}
    for expert in range(EXPERTS):
        for name, shape in _MATRICES.items():
            module = f"{expert}.{name}_proj"
            stored, values[module] = case.encode(*shape)
            tensors |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
    x = torch.randn(case.tokens, HIDDEN).to(getattr(torch, DTYPE))
    logits, options = torch.randn(case.tokens, EXPERTS), {}
    bias = torch.randn(EXPERTS) / 8 if case.has_score_bias else None
    if bias is not None:
        options["e_score_correction_bias"] = bias.to(_DEVICE)
    weights, ids = _choices(logits.double(), bias, case.options)
    expected = _expected(x.double(), values, weights, ids, case.options)
    if case.has_shared:
        options["shared_experts"] = torch.nn.Tanh()
        expected += x.double().tanh()
    out = sum(_run_rank(case, rank, tensors, x, logits, **options) for rank in range(case.ranks))
    return float(((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def run(table):
    """For each case that `table()` names: its error, or what it raised, and the report."""
    import benchmarks.engines.loopback  # noqa: F401

    # isort: split
    from vllm.v1.worker.workspace import init_workspace_manager

    from infini.ops.vllm import _parts, _report

    _parts.register_all()  # On a GPU a worker would, and there is none here.
    init_workspace_manager(torch.device(_DEVICE))  # For vLLM's own kernels.
    results = {}
    for name, case in table().items():
        with mock.patch.multiple(_report, _ours=set(), _theirs=set()), torch.inference_mode():
            try:
                outcome = _error_of(case)
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            results[name] = outcome, _report.line()
    return results
