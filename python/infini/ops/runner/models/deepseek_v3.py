"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts chosen in groups."""

from infini.ops.runner import blocks

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "first_k_dense_replace": 3,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "max_position_embeddings": 4096,
}
_NAMES = blocks.ExpertNames.of_transformers("mlp.gate", "mlp.experts")


def build(scope: blocks.Scope) -> blocks.Decoder:
    config = scope.config
    config.require(
        scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, sliding_window=None
    )
    num_layers = len(blocks.layer_types(config, ["full_attention"]))
    heads = blocks.LatentHeads.parse(config)
    rope = blocks.Rope(scope, heads.rope_dim)
    routing = blocks.Routing.parse(
        config, "num_local_experts", "n_routed_experts", renormalize=config.flag("norm_topk_prob")
    ).in_groups(config)
    width = config.count("moe_intermediate_size")
    shared = blocks.SharedExpert("mlp.shared_experts", width * config.count("n_shared_experts"))
    # These layers draft tokens for speculative decoding.
    for extra in range(config.count("num_nextn_predict_layers", 1, minimum=0, maximum=64)):
        scope.weights.pass_over(f"model.layers.{num_layers + extra}")

    def make_mlp(layer: blocks.Scope, index: int) -> blocks.Block:
        if index < config.count("first_k_dense_replace", minimum=0):
            return blocks.Mlp(layer / "mlp", config.count("intermediate_size"))
        return blocks.Experts(layer, routing, width, _NAMES, shared=shared)

    def make_layer(layer: blocks.Scope, index: int) -> blocks.Layer:
        attention = blocks.LatentAttention(layer / "self_attn", heads, rope)
        return {"input_layernorm": attention, "post_attention_layernorm": make_mlp(layer, index)}

    return blocks.Decoder(scope, make_layer)
