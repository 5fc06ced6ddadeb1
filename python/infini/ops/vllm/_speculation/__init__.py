"""Speculative decoding on the CPU. On a GPU, vLLM's own kernels draft and verify."""

from typing import TYPE_CHECKING, Any

from vllm.platforms import current_platform

from infini.ops.errors import UnsupportedError
from infini.ops.vllm import _patches, _report
from infini.ops.vllm._speculation import drafter_inputs, verify

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_GPU_METHODS = ("ngram_gpu", "dflash", "dspark")


def require_runs_on_cpu(config: "VllmConfig") -> None:
    speculation = config.speculative_config
    if speculation is None:
        return
    if speculation.method in _GPU_METHODS:
        option = f"method={speculation.method!r}"
    elif speculation.rejection_sample_method != "standard":
        option = f"rejection_sample_method={speculation.rejection_sample_method!r}"
    elif config.model_config is not None and config.model_config.use_fp64_gumbel:
        option = "use_fp64_gumbel=True"
    else:
        return
    raise UnsupportedError(f"speculative decoding with {option} needs a GPU")


def _is_ours(**_: Any) -> bool:
    _report.ours("verification of drafts")
    return True


def register() -> None:
    if current_platform.is_cpu():
        _patches.substitute(verify.RejectionSampler, _is_ours)
        drafter_inputs.define()
