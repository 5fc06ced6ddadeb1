"""Qwen3-MoE: Qwen3's attention, and experts in all of the layers or in some."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_NAMES = blocks.ExpertNames.of_transformers("mlp.gate", "mlp.experts")


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    # Unlike Qwen3's, the window is in every layer, whatever `max_window_layers` says.
    window = blocks.common_window(config, enabled=config.flag("use_sliding_window"))
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)
    bias = config.flag("attention_bias")
    count_key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    has_experts = config.count(count_key, minimum=0) > 0
    step, dense_layers = config.count("decoder_sparse_step", 1), config.integers("mlp_only_layers")

    def make_mlp(layer: blocks.Scope, index: int) -> blocks.Block:
        if not has_experts or index in dense_layers or (index + 1) % step:
            return blocks.Mlp(layer / "mlp", config.count("intermediate_size"))
        routing = blocks.Routing.parse(config, count_key, renormalize=config.flag("norm_topk_prob"))
        return blocks.Experts(layer, routing, config.count("moe_intermediate_size"), _NAMES)

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(
            layer / "self_attn",
            heads,
            rope,
            window=window,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
        )
        return {"input_layernorm": attention, "post_attention_layernorm": make_mlp(layer, index)}

    return blocks.Decoder(scope, make_layer)
