"""Sampling, in both of vLLM's model runners. Neither has an extension point for its sampler."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.sample import sampler
from vllm.v1.sample.ops import penalties

from infini.ops.vllm import _patches, _report
from infini.ops.vllm._sampling import first_runner
from infini.ops.vllm._sampling.generators import CpuGenerator


def _is_ours(use_fp64_gumbel: bool = False, num_speculative_tokens: int = 1, **_: Any) -> bool:
    """Takes the keywords of either sampler's constructor."""
    if use_fp64_gumbel:
        _report.theirs("sampling", "use_fp64_gumbel was asked for")
    elif num_speculative_tokens > 1:
        # A seeded request's tokens would depend on whether another in its batch has drafts.
        _report.theirs("sampling", "the second runner's verification draws the tokens itself")
    else:
        _report.ours("sampling")
        return True
    return False


def _mend_cpu_runner() -> None:
    from vllm.v1.worker.gpu_input_batch import CachedRequestState

    finish_request_state = CachedRequestState.__post_init__

    def finish_with_offset(request: Any) -> None:
        finish_request_state(request)
        if request.generator is not None:
            request.generator = CpuGenerator().manual_seed(request.generator.initial_seed())

    _patches.patch(CachedRequestState, "__post_init__", finish_with_offset)
    # Compiled, this one comparison would stall the first request that asks for a rank.
    uncompiled = sampler.batched_count_greater_than.__wrapped__
    _patches.patch(sampler, "batched_count_greater_than", uncompiled)


def register() -> None:
    _patches.substitute(first_runner.Sampler, _is_ours)
    _patches.patch(penalties, "apply_penalties", first_runner.apply_penalties)
    if current_platform.is_cpu():
        _mend_cpu_runner()
    else:
        from infini.ops.vllm._sampling import second_runner

        _patches.substitute(second_runner.Sampler, _is_ours)
