"""What only NVIDIA's decode kernel can get wrong: it starts before its indices are written."""

import pytest
import torch

from infini import ops
from tests.support import cases

pytestmark = pytest.mark.cuda


@cases("stale", [-(2**31), -1, 0, 5, 2**31 - 1])
@cases("batch", [1, 8, 40])
def test_indices_may_come_from_the_kernel_just_before(batch, stale):
    pages = 64
    q = torch.randn(batch, 1, 8, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, batch * pages, 16, 4, 128, dtype=q.dtype, device="cuda")
    # The lengths and the table end a long buffer, which keeps its writer busy.
    fresh = torch.zeros(1 << 22, dtype=torch.int32, device="cuda")
    fresh[-batch:] = torch.randint(1, 16 * pages, (batch,))
    fresh[-batch * (pages + 1) : -batch] = torch.randperm(batch * pages)
    indices, zeros = fresh.clone(), torch.zeros_like(fresh)
    lengths, table = indices[-batch:], indices[-batch * (pages + 1) : -batch].view(batch, pages)
    expected, out = torch.empty_like(q), torch.empty_like(q)
    ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, out=expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.add(fresh, zeros, indices)
        ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, out=out)
    for _ in range(5):
        indices.fill_(stale)
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)
    ops.check_errors("cuda")
