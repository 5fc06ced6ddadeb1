"""`fused_experts` on the parameters of `transformers`' expert modules, as they are."""

import pytest
import torch

from infini import ops
from tests.support import cases
from tests.support.experts import Layer, place

transformers = pytest.importorskip("transformers", minversion="5")

pytestmark = pytest.mark.one_width

SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}


@cases("tokens", [1, 50])
@cases(
    "model_type, settings, activation",
    [
        ("qwen3_moe", {"moe_intermediate_size": 48, "num_experts": 4}, "silu"),
        ("mixtral", {"num_local_experts": 4, "hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("gpt_oss", {"num_local_experts": 4}, "swigluoai"),
    ],
)
def test_experts_module(target, model_type, settings, activation, tokens):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    experts = model.layers[0].mlp.experts.requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(std=1)  # Large enough for gpt-oss's clamps.
    call = Layer(tokens, 64, 48, dtype=torch.float32).arguments(activation=activation)
    call |= {"w1": experts.gate_up_proj, "w2": experts.down_proj}
    if model_type == "gpt_oss":
        call |= {"w1": call["w1"].mT, "w1_bias": experts.gate_up_proj_bias}
        call |= {"w2": call["w2"].mT, "w2_bias": experts.down_proj_bias}
    expected = experts(call["hidden_states"], call["topk_ids"].long(), call["topk_weights"])
    placed = place(target, call)
    target.run(ops.fused_experts, **placed)
    torch.testing.assert_close(placed["out"].cpu(), expected, rtol=1e-5, atol=2e-4)
