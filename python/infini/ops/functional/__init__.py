"""The operators as functions that allocate their outputs and return them.

Signatures and defaults are those of PyTorch, vLLM, FlashAttention or FlashInfer, as each function
says. A result has the array type of the first argument: PyTorch, NumPy, CuPy or JAX. Arguments are
checked by the operator of the same name, and dtypes are never promoted.
"""

from infini.ops.functional._attention import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    reshape_and_cache,
    reshape_and_cache_flash,
    rotary_embedding,
    scaled_dot_product_attention,
)
from infini.ops.functional._elementwise import (
    add,
    cast,
    cat,
    embedding,
    gelu,
    mul,
    relu,
    sigmoid,
    silu,
    silu_and_mul,
)
from infini.ops.functional._experts import (
    grouped_topk,
    moe_align_block_size,
    moe_sum,
    topk_sigmoid,
    topk_softmax,
)
from infini.ops.functional._products import cutlass_scaled_mm, linear, matmul
from infini.ops.functional._rows import (
    apply_repetition_penalties,
    argmax,
    causal_softmax,
    fused_add_rms_norm,
    rms_norm,
    scaled_softmax,
    softmax,
    top_k_top_p_sampling_from_logits,
)

__all__ = [
    "add",
    "apply_repetition_penalties",
    "argmax",
    "cast",
    "cat",
    "causal_softmax",
    "cutlass_scaled_mm",
    "embedding",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_add_rms_norm",
    "gelu",
    "grouped_topk",
    "linear",
    "matmul",
    "moe_align_block_size",
    "moe_sum",
    "mul",
    "relu",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "scaled_softmax",
    "sigmoid",
    "silu",
    "silu_and_mul",
    "softmax",
    "top_k_top_p_sampling_from_logits",
    "topk_sigmoid",
    "topk_softmax",
]
