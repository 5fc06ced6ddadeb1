"""Mixtral: Mistral with experts in place of each MLP."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
}
_NAMES = [
    blocks.ExpertNames("block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3", "w2")),
    *blocks.ExpertNames.of_transformers("mlp.gate", "mlp.experts"),
    *blocks.ExpertNames.of_transformers("block_sparse_moe.gate", "block_sparse_moe.experts"),
]


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    window = blocks.common_window(config, enabled=True)
    heads = blocks.Heads.parse(config)
    rope = blocks.Rope(scope, heads.head_dim)
    routing = blocks.Routing.parse(config, "num_experts", "num_local_experts")

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.Attention(layer / "self_attn", heads, rope, window=window)
        experts = blocks.Experts(layer, routing, config.count("intermediate_size"), _NAMES)
        return {"input_layernorm": attention, "post_attention_layernorm": experts}

    return blocks.Decoder(scope, make_layer)
