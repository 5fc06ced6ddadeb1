"""Granite: Llama with multipliers on the embedding, the scores, the residuals and the logits."""

from collections.abc import Callable

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def build(scope: blocks.Scope) -> blocks.Decoder:
    width, bias = scope.config.count("intermediate_size"), scope.config.flag("mlp_bias")
    return build_around(scope, lambda layer: blocks.Mlp(layer / "mlp", width, bias=bias))


def build_around(
    scope: blocks.Scope, make_mlp: Callable[[blocks.Scope], blocks.Block]
) -> blocks.Decoder:
    config = scope.config
    config.require(sliding_window=None)
    window = blocks.common_window(config, enabled=False)
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1)
    multipliers = blocks.Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        residual=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn",
            heads,
            rope,
            window=window,
            scale=scale,
            qkv_bias=bias,
            output_bias=bias,
        )
        return {"input_layernorm": attention, "post_attention_layernorm": make_mlp(layer)}

    return blocks.Decoder(scope, make_layer, multipliers)
