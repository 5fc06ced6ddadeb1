"""Gemma 3: a norm after each block too, and mostly windowed layers, with a rope of their own."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
    "norm_weight_bias": 1,
}
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "silu"}


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    config.require(use_bidirectional_attention=False)
    period = config.count("sliding_window_pattern", 6)
    windows = blocks.sliding_windows(config, enabled=True, period=period)
    heads = blocks.Heads.parse(config)
    global_rope, local_rope = _ropes(scope, heads.head_dim)
    activation = config.choice("hidden_activation", (*_ACTIVATIONS,), "gelu_pytorch_tanh")
    bias, width = config.flag("attention_bias"), config.count("intermediate_size")

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn",
            heads,
            local_rope if windows[index] else global_rope,
            window=windows[index],
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
        )
        mlp = blocks.Mlp(layer / "mlp", width, activation=_ACTIVATIONS[activation])
        return {
            "input_layernorm": blocks.ThenNorm(attention, layer / "post_attention_layernorm"),
            "pre_feedforward_layernorm": blocks.ThenNorm(mlp, layer / "post_feedforward_layernorm"),
        }

    multipliers = blocks.Multipliers(embedding=config.count("hidden_size") ** 0.5)
    return blocks.Decoder(scope, make_layer, multipliers)


def _ropes(scope: blocks.Scope, head_dim: int) -> tuple[blocks.Rope, blocks.Rope]:
    """`rope_parameters` has a section for each kind of layer. Of the older keys, `rope_scaling` is
    for the global layers alone."""
    config = scope.config
    sections = config.section("rope_parameters")
    for key in sorted(sections.values.keys() - {"full_attention", "sliding_attention"}):
        raise sections.error(key, "within full_attention or sliding_attention")

    def rope(kind: str, theta: float, scaling: dict[str, object]) -> blocks.Rope:
        settings = {"rope_theta": theta} | sections.section(kind).values | scaling
        own = scope.with_settings({"rope_parameters": settings, "rope_scaling": None})
        return blocks.Rope(own, head_dim)

    scaling = config.section("rope_scaling").values
    return (
        rope("full_attention", config.number("rope_theta", 1000000), scaling),
        rope("sliding_attention", config.number("rope_local_base_freq", 10000), {}),
    )
