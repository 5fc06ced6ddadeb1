"""Verifies drafts on the CPU, where vLLM's own verification needs compiled kernels.

The drafts are padded to `[requests, n]` with -1. A request has a row of logits for each of its
drafts and one more, and the row at place `i` draws `i` blocks further on in the request's stream.
"""

import torch
from vllm.v1.outputs import SamplerOutput
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from infini.ops import functional
from infini.ops.vllm._sampling import draw
from infini.ops.vllm._sampling.first_runner import settings_of
from infini.ops.vllm._sampling.generators import advance, take_streams


def _pad(rows: torch.Tensor, is_present: torch.Tensor, filler: int) -> torch.Tensor:
    padded = rows.new_full((*is_present.shape, *rows.shape[1:]), filler)
    padded[is_present] = rows
    return padded


def _keep_while_equal(
    drafts: torch.Tensor, drawn: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For drafts that were certain this is rejection sampling, and gives a seed's usual tokens."""
    lengths = (drafts == drawn[:, :-1]).cumprod(1).sum(1) + 1
    return drawn.masked_fill_(torch.arange(drawn.shape[1]) >= lengths[:, None], -1), lengths


class RejectionSampler(rejection_sampler.RejectionSampler):
    def forward(
        self,
        metadata: SpecDecodeMetadata,
        draft_probs: torch.Tensor | None,
        logits: torch.Tensor,
        sampling_metadata: SamplingMetadata,
    ) -> SamplerOutput:
        counts = torch.tensor(metadata.num_draft_tokens)[:, None]
        places = torch.arange(metadata.max_spec_len + 1)
        has_row, has_draft = places <= counts, places < counts
        request, place = has_row.nonzero(as_tuple=True)
        is_draft = has_draft[has_row]
        scores = self._penalized(logits, is_draft, metadata, sampling_metadata)
        settings = settings_of(sampling_metadata).of_rows(request)
        seeds, offsets = take_streams(sampling_metadata.generators, len(counts), logits.device)

        drafts = _pad(metadata.draft_token_ids, has_draft[:, :-1], -1)
        if draft_probs is None:
            drawn = draw.draw(
                scores, settings, seeds[request], offsets[request] + place, torch.int32
            )
            tokens, lengths = _keep_while_equal(drafts, _pad(drawn, has_row, -1))
        else:
            target_probs = _pad(functional.sampling_probs(scores, *settings), has_row, 0)
            draft_probs = _pad(draft_probs, has_draft[:, :-1], 0)
            tokens, lengths = functional.chain_speculative_sampling(
                draft_probs, drafts, target_probs, seed=seeds, offset=offsets
            )
        for row, generator in sampling_metadata.generators.items():
            advance(generator, int(lengths[row]) - 1)

        if (count := sampling_metadata.max_num_logprobs) is None:
            return SamplerOutput(tokens, None)
        shown = (
            draw.processed_logits(scores, settings) if self.is_processed_logprobs_mode else logits
        )
        rows = shown[is_draft], shown[~is_draft]
        return SamplerOutput(
            tokens, self._get_logprobs_tensors(count, metadata, logits, *rows, tokens)
        )

    def _penalized(
        self,
        logits: torch.Tensor,
        is_draft: torch.Tensor,
        metadata: SpecDecodeMetadata,
        sampling_metadata: SamplingMetadata,
    ) -> torch.Tensor:
        """A copy in fp32, after vLLM's penalties and masks, which count the drafts before a row."""
        scores = torch.empty(logits.shape, dtype=torch.float32)
        scores[~is_draft] = self.sampler.apply_logits_processors(
            logits[~is_draft].float(), sampling_metadata, predict_bonus_token=True
        )
        scores[is_draft] = self.apply_logits_processors(
            logits[is_draft].float(), sampling_metadata, metadata
        )
        return scores
