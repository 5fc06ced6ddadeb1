"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_STACKS = "gate_up_proj", "down_proj"
_MODULES = "gate_proj", "up_proj", "down_proj"
_ALPHA, _BETA = 1.702, 1


def build(scope: blocks.Scope) -> blocks.Decoder:
    if not scope.config.has("rope_parameters"):
        scope = scope.with_settings({"rope_parameters": _DEFAULT_ROPE})
    config = scope.config
    windows = blocks.sliding_windows(config, enabled=True, period=2)
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)
    routing = blocks.Routing.parse(config, "num_experts", "num_local_experts")
    bias, width = config.flag("attention_bias"), config.count("intermediate_size")
    # The rows of gate and up alternate, except in GGUF files, for which this is a key of our own.
    is_separate = config.flag("separate_gate_and_up")
    matrices, gate = (_MODULES, "silu_clamp") if is_separate else (_STACKS, "swigluoai")
    names = [blocks.ExpertNames("mlp.router", "mlp.experts", matrices, transposed=True)]
    activation = gate, [config.number("swiglu_limit", 7), _ALPHA, _BETA]

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn",
            heads,
            rope,
            window=windows[index],
            qkv_bias=bias,
            output_bias=bias,
            sinks=True,
        )
        experts = blocks.Experts(layer, routing, width, names, bias=True, activation=activation)
        return {"input_layernorm": attention, "post_attention_layernorm": experts}

    return blocks.Decoder(scope, make_layer)
