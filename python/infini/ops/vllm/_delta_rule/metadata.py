"""What the delta rule layers of one step share: where each sequence's state is.

Our operators take decodes and prompts in one call. A call either speculates for all of its
sequences or for none, so with speculation there are two, each with the other's sequences as
padding. That also holds in a graph, since vLLM replays one for a prompt as long as a draft.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor
from vllm.v1.kv_cache_interface import MambaSpec

_PADDING = -1


class Sequences(NamedTuple):
    """The arguments of `gated_delta_rule` that describe a batch."""

    cu_seqlens: torch.Tensor | None
    state_indices: torch.Tensor
    has_initial_state: torch.Tensor
    num_accepted_tokens: torch.Tensor | None
    max_seqlen: int


@dataclass
class Metadata:
    plain: Sequences
    speculating: Sequences | None = None
    speculating_rows: int = 0


class Builder(GDNAttentionMetadataBuilder):
    """vLLM passes the counts of accepted tokens only to subclasses of its own builders."""

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A graph replays on these, so each step fills them in place.
        size = vllm_config.scheduler_config.max_num_seqs
        self._states = torch.empty(size, dtype=torch.int32, device=device)
        self._has_initial_state = torch.empty(size, dtype=torch.bool, device=device)
        self._draft_states = self._states.new_empty(size, self.num_spec + 1)
        self._accepted = self._states.new_ones(size)
        self._runners_accepted = self._states.new_ones(size)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> Metadata:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        offsets, lengths = step.query_start_loc[: count + 1], step.seq_lens[:count]
        mode = self.vllm_config.cache_config.mamba_cache_mode
        table = mamba_get_block_table_tensor(
            step.block_table_tensor[:count], lengths, self.kv_cache_spec, mode
        )
        # vLLM does not clear a state, and takes a prompt of one token for a decode.
        has_initial_state = torch.gt(lengths, offsets.diff(), out=self._has_initial_state[:count])
        states = _without_null_block(table[:, 0], self._states[:count])
        metadata = Metadata(Sequences(offsets, states, has_initial_state, None, step.max_query_len))
        if self.use_spec_decode:
            accepted = self._accepted_counts(num_accepted_tokens, count)
            self._add_speculation(metadata, step, table, accepted, num_decode_draft_tokens_cpu)
        return metadata

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Metadata:
        return self.build(0, common_attn_metadata, torch.ones_like(self._accepted))

    def _accepted_counts(self, given: torch.Tensor | None, count: int) -> torch.Tensor:
        """The first model runner gives no counts in a step without drafts, although the step before
        may have accepted some. It does update the buffer of which it last gave us the start.
        """
        if given is not None:
            self._runners_accepted = given
        counts = self._runners_accepted.as_strided((count,), (1,))
        return torch.clamp(counts, min=1, out=self._accepted[:count])

    def _add_speculation(
        self,
        metadata: Metadata,
        step: CommonAttentionMetadata,
        table: torch.Tensor,
        accepted: torch.Tensor,
        drafts: torch.Tensor | None,
    ) -> None:
        count, width = step.num_reqs, self.num_spec + 1
        offsets = step.query_start_loc_cpu[: count + 1].numpy()
        # A decode without drafts must also start from the last token that was accepted.
        speculates = np.diff(offsets) == 1
        if drafts is not None:
            speculates |= drafts[:count].numpy() >= 0
        rows = step.num_actual_tokens
        if step.max_query_len > width:  # Never in a graph. Leave out the prompts at the end.
            if not speculates.any():
                return
            count = int(np.flatnonzero(speculates)[-1]) + 1
            rows = int(offsets[count])

        plain, mask = metadata.plain, async_tensor_h2d(speculates[:count], table.device)
        plain.state_indices[:count].masked_fill_(mask, _PADDING)
        states = _without_null_block(table[:count, :width], self._draft_states[:count])
        metadata.speculating_rows = rows
        metadata.speculating = Sequences(
            step.query_start_loc[: count + 1],
            states.masked_fill_(~mask[:, None], _PADDING),
            plain.has_initial_state[:count],
            accepted[:count],
            width,
        )


def _without_null_block(blocks: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """vLLM pads a batch with its lowest block."""
    return torch.threshold(blocks, NULL_BLOCK_ID, _PADDING, out=out)


class Backend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
