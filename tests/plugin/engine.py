"""vLLM engines for tests: on the GPU if there is one, and each in a process of its own.

vLLM reads the switch once, and keeps much in globals. So a test's own process never imports it.
"""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU else "float32"
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")

VOCABULARY = 512
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Prompts are cut into chunks, which share steps with the decodes of other requests.
OPTIONS = {
    "dtype": DTYPE,
    "skip_tokenizer_init": True,
    "max_model_len": 320,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
    "max_logprobs": -1,
    "logprobs_mode": "raw_logits",
    "disable_log_stats": True,
}
_TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 400).tolist()
# The second round begins with the longest prompt of the first, and so meets the prefix cache.
ROUNDS = [[_TOKENS[:200], _TOKENS[200:203], _TOKENS[210:260], _TOKENS[260:261]], [_TOKENS[:280]]]


class Answer(NamedTuple):
    prompt: list
    tokens: list
    logits: np.ndarray  # [token, vocabulary]
    cached_tokens: int


class Run(NamedTuple):
    answers: list
    report: str


def our_parts(report):
    """The half of a report that names what we run."""
    return report.partition("vLLM runs")[0]


def _skip_triton_tuning():
    """Each kernel takes its first configuration. Stock's delta rule would try about 100."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, keywords: prune(self, keywords)[:1]


def _with_switch(value, function, arguments, keywords):
    os.environ["INFINI_OPS_VLLM"] = value
    if ON_GPU and value == "0":
        _skip_triton_tuning()
    try:
        return function(*arguments, **keywords)
    except Exception:  # Inductor's errors cannot be pickled.
        raise RuntimeError(traceback.format_exc()) from None


def submit(function, *arguments, ours=True, **keywords):
    """Begins `function(...)` in a new process, and returns its future."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        TORCHINDUCTOR_VEC_ISA_OK="1",  # Or each engine would import PyTorch again to find out.
        VLLM_CPU_OMP_THREADS_BIND="nobind",  # Binding wants a NUMA node for each rank.
    )
    if ON_GPU:
        context = multiprocessing.get_context("spawn")
    else:
        # Every engine is ours here, so they can share one import.
        os.environ["INFINI_OPS_VLLM"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.plugin.preloaded"])
    pool = ProcessPoolExecutor(1, context)
    future = pool.submit(_with_switch, str(int(ours)), function, arguments, keywords)
    pool.shutdown(wait=False)
    return future


def prepare_vllm():
    """Keeps it to this machine, and has it inspect a model without importing itself once more."""
    import benchmarks.engines  # noqa: F401  # isort: skip
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def start(model, **options):
    """A `vllm.LLM`, for a function that was given to `submit`."""
    prepare_vllm()
    from vllm import LLM

    from benchmarks.engines import loopback

    ranks = options.get("tensor_parallel_size", 1)
    executor = loopback.Processes if ranks > 1 else loopback.OneProcess
    return LLM(str(model), distributed_executor_backend=executor, **OPTIONS | options)


def generate(llm, prompts, new_tokens=12):
    from vllm import SamplingParams

    settings = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, logprobs=-1
    )
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
    return [
        Answer(
            prompt,
            list(output.outputs[0].token_ids),
            np.array([[row[i].logprob for i in sorted(row)] for row in output.outputs[0].logprobs]),
            output.num_cached_tokens,
        )
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def _report(worker):
    from infini.ops.vllm import _report

    return _report.line()


def answer(model, rounds=ROUNDS, **options):
    """Starts an engine and gives it each list of prompts in turn. For `submit`."""
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # To send `_report` to our own ranks.
    llm = start(model, **options)
    answers = [each for prompts in rounds for each in generate(llm, prompts)]
    return Run(answers, llm.collective_rpc(_report)[0])


def save(folder, family, **config):
    """Saves a tiny random model of a `model_type` in bf16, and returns it in fp32."""
    settings = transformers.AutoConfig.for_model(family, **TINY | config)
    return save_model(folder, transformers.AutoModelForCausalLM.from_config(settings))


def save_model(folder, model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms and biases begin as constants, which hide mistakes.
                parameter += 0.2 * torch.randn_like(parameter)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return model.eval()


def _error(logits, expected):
    """The root mean square of the worst token's errors, in units of the logits' deviation."""
    return np.sqrt(np.mean((logits - expected) ** 2, axis=-1)).max() / expected.std()


def assert_like_transformers(run, model, tolerance=0.05 if ON_GPU else 1e-4):
    for prompt, tokens, logits, _ in run.answers:
        with torch.no_grad():
            expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert _error(logits, expected.float().numpy()) < tolerance


def assert_like_stock(run, stock, tolerance=0.05):
    """Compares each answer for as long as both engines have read the same tokens."""
    compared = 0
    for ours, theirs in zip(run.answers, stock.answers, strict=True):
        rows = 1 + np.cumprod(np.equal(ours.tokens, theirs.tokens)[:-1]).sum()
        assert _error(ours.logits[:rows], theirs.logits[:rows]) < tolerance
        compared += rows
    assert compared > 2 * len(run.answers)


def compare(folder, model=None, tolerance=None, **options):
    """Our run, once it has matched `model` if there is one, and on a GPU stock vLLM."""
    bound = {} if tolerance is None else {"tolerance": tolerance}
    stock = submit(answer, folder, ours=False, **options) if ON_GPU else None
    run = submit(answer, folder, **options).result()
    if model is not None:
        assert_like_transformers(run, model, **bound)
    if stock is not None:
        assert_like_stock(run, stock.result(), **bound)
    return run
