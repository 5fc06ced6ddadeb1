"""Qwen3.5: the gated delta rule in most layers, and gated attention in the others."""

from collections.abc import Callable

from infini.ops.runner import blocks

COMMON_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
    "norm_weight_bias": 1,
}
DEFAULTS = COMMON_DEFAULTS | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}


def build(scope: blocks.Scope) -> blocks.Decoder:
    width = scope.config.count("intermediate_size")
    return build_around(scope, lambda layer: blocks.Mlp(layer / "mlp", width))


def build_around(
    scope: blocks.Scope, make_mlp: Callable[[blocks.Scope], blocks.Block]
) -> blocks.Decoder:
    config = scope.config
    config.require(attn_output_gate=True, sliding_window=None)
    period = config.count("full_attention_interval", 4)
    kinds = blocks.layer_types(config, ["full_attention", "linear_attention"], period=period)
    heads, delta_heads = blocks.Heads.parse(config), blocks.DeltaHeads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim, partial=True, multi_axis=True)
    bias = config.flag("attention_bias")
    scope.weights.pass_over("mtp")  # It drafts tokens for speculative decoding.

    def make_attention(layer: blocks.Scope, index: int) -> blocks.Block:
        if kinds[index] == "linear_attention":
            return blocks.DeltaRule(layer / "linear_attn", delta_heads)
        return blocks.Attention(
            layer / "self_attn",
            heads,
            rope,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            output_gate=True,
        )

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = make_attention(layer, index)
        return {"input_layernorm": attention, "post_attention_layernorm": make_mlp(layer)}

    return blocks.Decoder(scope, make_layer)
