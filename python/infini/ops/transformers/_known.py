"""The code that we have read and can stand in for, by its fingerprint.

Each row names one place in `transformers` 5.17 that has this code; most have many more. To add one,
read the code, then take `_code.read(cls.forward, cls).fingerprint`. Code that a later version
changes has another fingerprint, and stays stock until it gets a row.
"""

from typing import NamedTuple


class Known(NamedTuple):
    kind: str
    """A key of `_kinds.KINDS`, or for a function, of `_own_code.SWAPS`."""
    example: str
    """A model and a name in its file, or else a path within `transformers`."""


MODULES = {
    "cd252766bf15": Known("linear", "falcon.FalconLinear"),
    "f14325d3e64c": Known("transposed linear", "pytorch_utils.Conv1D"),
    "bd4970780b23": Known("fp8 linear", "integrations.finegrained_fp8.FP8Linear"),
    "3346bc2f2612": Known("norm", "llama.LlamaRMSNorm"),
    "8cfe36637faa": Known("norm", "t5.T5LayerNorm"),
    "377096e0831f": Known("norm in fp32", "gpt_oss.GptOssRMSNorm"),
    "3fb1a3fe49b7": Known("norm in fp32", "helium.HeliumRMSNorm"),
    "305d732e668c": Known("Llama 4 norm", "llama4.Llama4TextRMSNorm"),
    "bd99ca4b3b70": Known("Gemma norm", "gemma3.Gemma3RMSNorm"),
    "b905a5777df7": Known("Gemma 4 norm", "gemma4.Gemma4RMSNorm"),
    "f62535bcd26f": Known("weightless norm", "nanochat.NanoChatRMSNorm"),
    "4ec6e8412bca": Known("Cohere norm", "cohere.CohereLayerNorm"),
    "64153e109bec": Known("gated norm", "qwen3_5.Qwen3_5RMSNormGated"),
    "2a3e97ff984c": Known("gated norm", "kimi_linear.KimiLinearRMSNormGated"),
    "ab4afb0d6a07": Known("gated MLP", "llama.LlamaMLP"),
    "f720cbb4031d": Known("router", "mixtral.MixtralTopKRouter"),
    "5f2b201b394d": Known("router", "qwen3_moe.Qwen3MoeTopKRouter"),
    "41cd28eb7865": Known("router", "granitemoe.GraniteMoeTopKRouter"),
    "c91568681360": Known("softmax router", "qwen3_5_moe.Qwen3_5MoeTopKRouter"),
    "41ead420e96a": Known("biased router", "gpt_oss.GptOssTopKRouter"),
    "15d5fc27f464": Known("grouped router", "deepseek_v3.DeepseekV3TopkRouter"),
    "773de1d0f6ba": Known("experts", "mixtral.MixtralExperts"),
    "587dc8ebf123": Known("clamped experts", "gpt_oss.GptOssExperts"),
    "eb2097add2f5": Known("fp8 experts", "integrations.finegrained_fp8.FP8Experts"),
    "8d25a929a8e2": Known("sparse MLP", "mixtral.MixtralSparseMoeBlock"),
    "3660fb757efd": Known("sparse MLP", "qwen3_moe.Qwen3MoeSparseMoeBlock"),
    "456c3afe0ac7": Known("sparse MLP", "granitemoe.GraniteMoeMoE"),
    "b66ae56e7a57": Known("rotary", "llama.LlamaRotaryEmbedding"),
    "c6a10e2a794b": Known("rotary", "qwen2.Qwen2RotaryEmbedding"),
    "a4f47c0d164b": Known("attention", "llama.LlamaAttention"),
    "37a4989e3009": Known("attention", "mistral.MistralAttention"),
    "8eada6ddb41e": Known("attention", "qwen2.Qwen2Attention"),
    "510e92457f0b": Known("attention", "qwen3.Qwen3Attention"),
    "0b84f4bc47bf": Known("latent attention", "deepseek_v3.DeepseekV3Attention"),
    "4915b917f17e": Known("attention with sinks", "gpt_oss.GptOssAttention"),
    "1185d1da979b": Known("decoder layer", "llama.LlamaDecoderLayer"),
    "bcb7b8a2d516": Known("decoder layer", "mixtral.MixtralDecoderLayer"),
    "ce18ec748cfb": Known("decoder layer", "granite.GraniteDecoderLayer"),
    "2430fd3f273c": Known("decoder layer", "granitemoe.GraniteMoeDecoderLayer"),
    "9b0ac5a1dc30": Known("layer with sinks", "gpt_oss.GptOssDecoderLayer"),
}

FUNCTIONS = {
    "786e8f3e2d2a": Known("convolution", "qwen3_5.causal_conv1d_fn"),
    "09a9d9d5a9f1": Known("convolution step", "qwen3_5.causal_conv1d_update"),
    "9013d89287ef": Known("delta rule", "qwen3_5.torch_chunk_gated_delta_rule"),
    "3855023b2afa": Known("delta rule", "qwen3_5.torch_recurrent_gated_delta_rule"),
    "1c54cc356820": Known("eager attention with sinks", "gpt_oss.eager_attention_forward"),
}
