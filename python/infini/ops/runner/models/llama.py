"""Llama, and the models published in its form, such as SmolLM2."""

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
    config = scope.config
    config.require(sliding_window=None)
    windows = blocks.sliding_windows(config, enabled=False)
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)
    bias, width = config.flag("attention_bias"), config.count("intermediate_size")

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn", heads, rope, window=windows[index], qkv_bias=bias, output_bias=bias
        )
        mlp = blocks.Mlp(layer / "mlp", width, bias=config.flag("mlp_bias"))
        return {"input_layernorm": attention, "post_attention_layernorm": mlp}

    return blocks.Decoder(scope, make_layer)
