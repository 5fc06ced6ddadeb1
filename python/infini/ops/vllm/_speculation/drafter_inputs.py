"""The kernels with which vLLM's CPU runner prepares a step of a draft model or of EAGLE.

Each takes the arguments that `vllm.utils.cpu_triton_utils` passes, used or not. A drafter keeps the
rows of rejected tokens in its batch, as padding.
"""

import torch

from infini.ops.vllm import _cpu_kernels


def _newest_tokens(
    sampled: torch.Tensor,
    is_discarded: torch.Tensor,
    prompt_tokens: torch.Tensor,
    next_tokens: torch.Tensor,
    num_sampled: torch.Tensor,
    vocab_size: int,
    width: int,
    num_reqs: int,
) -> None:
    """Each request's newest token: the last that was sampled, or else one of its prompt."""
    is_token = (sampled >= 0) & (sampled < vocab_size) & ~is_discarded[:num_reqs, None]
    num_sampled.copy_(is_token.sum(1))
    last = sampled[torch.arange(num_reqs), num_sampled - 1]
    next_tokens.copy_(torch.where(num_sampled > 0, last, prompt_tokens[:num_reqs]))


def _count_rejected(
    draft_ends: torch.Tensor,
    num_sampled: torch.Tensor,
    query_starts: torch.Tensor,
    last_rows: torch.Tensor,
    num_rejected: torch.Tensor,
    num_reqs: int,
) -> None:
    """How many drafts each request lost, and the last of its rows that holds."""
    num_drafts = draft_ends.diff(prepend=draft_ends.new_zeros(1))
    num_rejected.copy_((num_drafts + 1 - num_sampled) * (num_drafts > 0))
    last_rows.copy_(query_starts[1 : num_reqs + 1] - 1 - num_rejected)


def _advance_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    next_positions: torch.Tensor,
    slots: torch.Tensor,
    block_size: int,
    max_model_len: int,
    no_slot: int,
) -> None:
    """Moves each request on by a token. One that has run out of room starts over, uncached."""
    count = len(positions)
    is_full = positions + 1 >= max_model_len
    next_positions.copy_((positions + 1).masked_fill_(is_full, 0))
    blocks = block_table[torch.arange(count), next_positions // block_size].long()
    slots.fill_(no_slot)
    slots[:count] = torch.where(is_full, no_slot, blocks * block_size + next_positions % block_size)
    seq_lens[:count] = (seq_lens[:count] + 1).clamp_(max=max_model_len).masked_fill_(is_full, 1)


def _expand_inputs(
    target_tokens: torch.Tensor,
    target_positions: torch.Tensor,
    next_tokens: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    is_rejected: torch.Tensor,
    is_masked: torch.Tensor,
    new_rows: torch.Tensor,
    hidden_state_rows: torch.Tensor,
    query_starts: torch.Tensor,
    last_rows: torch.Tensor,
    padding_token: int,
    mask_token: int,
    num_tokens: int,
    num_new: int,
    drops_first: bool,
) -> None:
    """Gives each request its kept tokens, its newest, `num_new - 1` masks, and then padding."""
    starts = query_starts.tolist()
    stop = 0
    for request, last in enumerate(last_rows.tolist()):
        begin, end = starts[request : request + 2]
        kept = target_tokens[begin + drops_first : last + 1]
        start = stop
        newest = start + len(kept)
        padding = newest + num_new
        stop = padding + end - last - 1

        tokens[start:newest] = kept
        tokens[newest] = next_tokens[request]
        tokens[newest + 1 : padding] = mask_token
        tokens[padding:stop] = padding_token
        positions[start:padding] = target_positions[begin] + torch.arange(padding - start)
        positions[padding:stop] = 0
        rows = torch.arange(start, stop)
        is_masked[start:stop] = (rows > newest) & (rows < padding)
        is_rejected[start:stop] = rows >= padding
        new_rows.view(-1, num_new)[request] = torch.arange(newest, padding)
        if drops_first:
            hidden_state_rows[begin:end] = rows[: end - begin]


def define() -> None:
    expanded = "tokens", "positions", "is_rejected", "is_masked", "new_rows", "hidden_state_rows"
    for name, kernel, changed in (
        ("eagle_prepare_next_token_padded", _newest_tokens, ("next_tokens", "num_sampled")),
        ("eagle_prepare_inputs_padded", _count_rejected, ("last_rows", "num_rejected")),
        (
            "eagle_step_slot_mapping_metadata",
            _advance_slots,
            ("seq_lens", "next_positions", "slots"),
        ),
        ("copy_and_expand_eagle_inputs", _expand_inputs, expanded),
    ):
        _cpu_kernels.supply(f"{name}_kernel_impl", kernel, changed)
