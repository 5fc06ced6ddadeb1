"""Mistral: a sliding window, and no biases."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    windows = blocks.sliding_windows(config, enabled=True)
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(layer / "self_attn", heads, rope, window=windows[index])
        mlp = blocks.Mlp(layer / "mlp", config.count("intermediate_size"))
        return {"input_layernorm": attention, "post_attention_layernorm": mlp}

    return blocks.Decoder(scope, make_layer)
