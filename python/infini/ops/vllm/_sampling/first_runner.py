"""The sampler of vLLM's first model runner, `v1/sample/`."""

import torch
from vllm.v1.outputs import SamplerOutput
from vllm.v1.sample import sampler
from vllm.v1.sample.logits_processor import (
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata

from infini import ops
from infini.ops.vllm._sampling import draw
from infini.ops.vllm._sampling.generators import take_streams


def settings_of(metadata: SamplingMetadata) -> draw.Settings:
    if metadata.all_greedy:
        return draw.GREEDY
    min_p = None
    for processor in metadata.logitsprocs.argmax_invariant:
        if type(processor) is MinPLogitsProcessor and processor.min_p_count:
            min_p = processor.min_p.view(-1)
    return draw.Settings(metadata.top_k, metadata.top_p, min_p, metadata.temperature)


def _has_to_run(processor: LogitsProcessor) -> bool:
    """Min-p is part of the draw, and vLLM's other two often have no request. A user's may."""
    if type(processor) is LogitBiasLogitsProcessor:
        return bool(processor.biases)
    if type(processor) is MinTokensLogitsProcessor:
        return bool(processor.min_toks)
    return type(processor) is not MinPLogitsProcessor


def _changes_logits(metadata: SamplingMetadata) -> bool:
    budgets = metadata.thinking_budget_state_holder
    return (
        not metadata.no_penalties
        or metadata.allowed_token_ids_mask is not None
        or bool(metadata.bad_words_token_ids)
        or (budgets is not None and budgets.has_tracked_requests())
        or any(map(_has_to_run, metadata.logitsprocs.all))
    )


def _choose(
    logits: torch.Tensor, settings: draw.Settings, generators: dict[int, torch.Generator]
) -> torch.Tensor:
    if settings is draw.GREEDY:
        return draw.likeliest(logits, torch.int32)
    seeds, offsets = take_streams(generators, logits.shape[0], logits.device)
    return draw.draw(logits, settings, seeds, offsets, torch.int32)


class Sampler(sampler.Sampler):
    """A plain step reads the logits as they are. Any other is vLLM's, around our `sample`."""

    def forward(
        self,
        logits: torch.Tensor,
        sampling_metadata: SamplingMetadata,
        predict_bonus_token: bool = False,
        logprobs_mode_override: str | None = None,
    ) -> SamplerOutput:
        metadata = sampling_metadata
        count = metadata.max_num_logprobs
        if (
            _changes_logits(metadata)
            or metadata.logprob_token_ids
            or not draw.has_logprobs(logprobs_mode_override or self.logprobs_mode, count)
        ):
            return super().forward(logits, metadata, predict_bonus_token, logprobs_mode_override)
        tokens = _choose(logits, settings_of(metadata), metadata.generators)
        return SamplerOutput(tokens.unsqueeze(1), draw.logprobs_of(logits, count, tokens))

    def sample(
        self,
        logits: torch.Tensor,
        sampling_metadata: SamplingMetadata,
        logprobs_mode_override: str | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        metadata = sampling_metadata
        settings = settings_of(metadata)
        processors = metadata.logitsprocs.argmax_invariant
        if not metadata.all_greedy and any(map(_has_to_run, processors)):
            # A user's processor sees the logits after the temperature and min-p.
            logits = self.apply_temperature(logits, metadata.temperature, metadata.all_random)
            for processor in processors:
                logits = processor.apply(logits)
            settings = settings._replace(min_p=None, temperature=metadata.temperature.sign())
        tokens = _choose(logits, settings, metadata.generators)

        mode = logprobs_mode_override or self.logprobs_mode
        is_wanted = metadata.max_num_logprobs is not None or metadata.logprob_token_ids
        if not (is_wanted and mode.startswith("processed")):
            return tokens, None
        processed = draw.processed_logits(logits, settings)
        return tokens, processed if mode == "processed_logits" else self.compute_logprobs(processed)


def apply_penalties(
    logits: torch.Tensor,
    prompts: torch.Tensor,
    answers: torch.Tensor,
    presence: torch.Tensor,
    frequency: torch.Tensor,
    repetition: torch.Tensor,
) -> torch.Tensor:
    """`prompts` and `answers` are rows of tokens, padded with the size of the vocabulary."""
    rows, vocabulary = logits.shape
    in_prompt = logits.new_zeros((rows, vocabulary + 1), dtype=torch.bool)
    in_prompt.scatter_(1, prompts, True)
    counts = logits.new_zeros((rows, vocabulary + 1), dtype=torch.int32)
    counts.scatter_add_(1, answers, torch.ones_like(answers, dtype=torch.int32))
    penalties = repetition, frequency, presence
    ops.apply_penalties(logits, in_prompt[:, :-1], counts[:, :-1], *penalties, None)
    return logits
