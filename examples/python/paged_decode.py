"""One decode step over a paged KV cache, checked against PyTorch's attention."""

import torch

from infini import ops
from infini.ops import functional as F

torch.set_default_device("cuda" if ops.Linear.active_implementation_indices("cuda") else "cpu")
tokens, heads, kv_heads, head_dim, page_size = 40, 8, 2, 64, 16

key_cache, value_cache = torch.empty(2, 10, page_size, kv_heads, head_dim)
block_table = torch.tensor([[7, 2, 5]], dtype=torch.int32)  # This sequence's pages, in order.
positions = torch.arange(tokens)
slots = block_table[0, positions // page_size] * page_size + positions % page_size

key, value = torch.randn(2, tokens, kv_heads, head_dim)
unit = torch.ones(1)
F.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "auto", unit, unit)

query = torch.randn(1, 1, heads, head_dim)
lengths = torch.tensor([tokens], dtype=torch.int32)
out = F.flash_attn_with_kvcache(
    query, key_cache, value_cache, cache_seqlens=lengths, block_table=block_table
)

expected = torch.nn.functional.scaled_dot_product_attention(
    query[0].transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), enable_gqa=True
)
torch.testing.assert_close(out[0], expected.transpose(0, 1))
print("paged attention agrees with PyTorch on", out.device)
