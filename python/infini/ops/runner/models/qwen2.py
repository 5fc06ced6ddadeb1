"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window in the later layers."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    windows = blocks.sliding_windows(
        config,
        enabled=config.flag("use_sliding_window"),
        first_layer=config.count("max_window_layers", 28, minimum=0),
    )
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn", heads, rope, window=windows[index], qkv_bias=True
        )
        mlp = blocks.Mlp(layer / "mlp", config.count("intermediate_size"))
        return {"input_layernorm": attention, "post_attention_layernorm": mlp}

    return blocks.Decoder(scope, make_layer)
