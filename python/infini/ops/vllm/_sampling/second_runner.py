"""The sampler of vLLM's second model runner, `v1/worker/gpu/sample/`.

That runner keeps a request's settings in a slot of its own, a seed among them. The offset of a draw
is the position of the token before it, as in vLLM.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from infini.ops.vllm._sampling import draw

Slots = NDArray[np.int32]


class _Plan(NamedTuple):
    """What holds of a batch until a request joins, leaves or moves."""

    slots: bytes
    settings: draw.Settings
    seeds: torch.Tensor | None  # `None` if every request is greedy.
    logprobs_count: int | None
    changes_logits: bool
    is_plain: bool  # Whether `draw` does all that the requests ask for.
    num_sampled: torch.Tensor  # In a decode step. The runner only reads these two.
    num_rejected: torch.Tensor

    def choose(self, logits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if self.seeds is None:
            return draw.likeliest(logits, torch.int64)
        offsets = positions[: logits.shape[0]]
        return draw.draw(logits, self.settings, self.seeds, offsets, torch.int64)


class Sampler(sampler.Sampler):
    """A plain decode step is one kernel. Any other step is vLLM's, around our `sample`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        size, device = self.req_states.max_num_reqs, self.req_states.device
        self._ones = torch.ones(size, dtype=torch.int32, device=device)
        self._zeros = torch.zeros_like(self._ones)
        self._plan: _Plan | None = None

    def add_request(self, *args: Any, **kwargs: Any) -> None:
        super().add_request(*args, **kwargs)
        self._plan = None

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        batch = input_batch
        plan = self._plan_for(batch.idx_mapping_np, batch.idx_mapping)
        if not plan.is_plain or batch.num_tokens != batch.num_reqs or batch.is_prefilling_np.any():
            return super().__call__(logits, batch)
        tokens = plan.choose(logits, batch.positions)
        return SamplerOutput(
            sampled_token_ids=tokens.unsqueeze(1),
            logprobs_tensors=draw.logprobs_of(logits, plan.logprobs_count, tokens),
            num_nans=None,
            num_sampled=plan.num_sampled,
            num_rejected=plan.num_rejected,
        )

    def sample(
        self,
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping_np: Slots,
        pos: torch.Tensor,
        input_ids: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        return_logprobs: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        plan = self._plan_for(idx_mapping_np, expanded_idx_mapping)
        reports_processed = self.logprobs_mode.startswith("processed")
        if plan.changes_logits:
            if return_logprobs and not reports_processed:
                logits = logits.clone()
            rows = logits, expanded_idx_mapping, idx_mapping_np
            self.logit_bias_state.apply_logit_bias(*rows, pos)
            self.penalties_state.apply_penalties(*rows, input_ids, expanded_local_pos)
            self.bad_words_state.apply_bad_words(*rows, input_ids, expanded_local_pos)
        tokens = plan.choose(logits, pos)
        if return_logprobs and reports_processed:
            logits = draw.processed_logits(logits, plan.settings)
        return tokens, logits

    def _plan_for(self, slots: Slots, device_slots: torch.Tensor) -> _Plan:
        if self._plan is None or self._plan.slots != slots.tobytes():
            self._plan = self._make_plan(slots, device_slots)
        return self._plan

    def _make_plan(self, slots: Slots, device_slots: torch.Tensor) -> _Plan:
        states = self.sampling_states
        settings, seeds = draw.GREEDY, None
        if states.temperature.np[slots].any():
            top_k, top_p = states.get_top_k_top_p(device_slots, slots)
            min_p = states.min_p.gpu[device_slots] if states.min_p.np[slots].any() else None
            settings = draw.Settings(top_k, top_p, min_p, states.temperature.gpu[device_slots])
            seeds = states.seeds.gpu[device_slots]
        count = states.max_num_logprobs(slots)
        count = None if count == NO_LOGPROBS else count
        changes_logits = bool(
            self.logit_bias_state.use_logit_bias[slots].any()
            or self.penalties_state.use_penalty[slots].any()
            or self.bad_words_state.num_bad_words.np[slots].any()
        )
        is_plain = (
            not (changes_logits or self.compute_nans)
            and not self.logprob_token_ids_state.max_num_token_ids(slots)
            and draw.has_logprobs(self.logprobs_mode, count)
        )
        return _Plan(
            slots=slots.tobytes(),
            settings=settings,
            seeds=seeds,
            logprobs_count=count,
            changes_logits=changes_logits,
            is_plain=is_plain,
            num_sampled=self._ones[: len(slots)],
            num_rejected=self._zeros[: len(slots)],
        )
