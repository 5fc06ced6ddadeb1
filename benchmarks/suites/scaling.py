"""Time at ten times the usual size, beside the work. `tests/test_scaling.py` does so for memory.

The last column is the growth of the time over that of the work: 1 is in proportion, and a cost
that is quadratic where the work is linear tends to 10.
"""

import functools
import json
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks import timing
from benchmarks.bench import Bench
from benchmarks.timing import Call
from infini import ops
from infini.ops.runner.checkpoint import PRESETS, Checkpoint, RandomWeights, Sampling
from infini.ops.runner.devices import Ranks, arrays_for, choose_device
from infini.ops.runner.engine import Engine
from infini.ops.runner.models import load_weights

FACTOR = 10
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, EXPERTS, TOP_K = 2048, 8, 2, 128, 16, 128, 8


@dataclass(frozen=True)
class Workload:
    operator: str
    growing: str  # What `size` counts.
    prepare: Callable[[Bench, int], Call]  # Allocates the arguments for a size.
    cpu_size: int
    gpu_size: int
    power: int = 1  # The work grows as the size to this power.
    on_host: bool = False  # Its time is the host's, which a CUDA graph would leave out.

    def usual_size(self, device: str) -> int:
        return self.cpu_size if device == "cpu" else self.gpu_size


def integers(bench: Bench, limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, dtype=torch.int32, device=bench.device)


def count_to(bench: Bench, end: int, step: int = 1) -> Tensor:
    return torch.arange(0, end, step, dtype=torch.int32, device=bench.device)


def add(bench: Bench, tokens: int) -> Call:
    return functools.partial(ops.add, *(bench.randn(tokens, HIDDEN) for _ in range(3)))


def transpose(bench: Bench, tokens: int) -> Call:
    source, out = bench.randn(HIDDEN, tokens).T, bench.randn(tokens, HIDDEN)
    return lambda: ops.copy(source, False, out)


def embedding(bench: Bench, tokens: int) -> Call:
    table, ids = bench.randn(4096, HIDDEN), integers(bench, 4096, tokens)
    return functools.partial(ops.embedding, table, ids, bench.randn(tokens, HIDDEN))


def rms_norm(bench: Bench, tokens: int, width: int = HIDDEN) -> Call:
    x, out = bench.randn(tokens, width), bench.randn(tokens, width)
    return functools.partial(ops.rms_norm, x, bench.randn(width), out)


def softmax(bench: Bench, rows: int, width: int = HIDDEN) -> Call:
    x, out = bench.randn(rows, width), bench.randn(rows, width)
    return lambda: ops.softmax(x, -1, None, out)


def argmax(bench: Bench, width: int) -> Call:
    x, out = bench.randn(64, width), integers(bench, 1, 64).long()
    return lambda: ops.argmax(x, -1, False, out)


def linear(bench: Bench, m: int = 16, n: int = HIDDEN, k: int = HIDDEN) -> Call:
    x, weight, out = bench.randn(m, k), bench.randn(n, k), bench.randn(m, n)
    return lambda: ops.linear(x, weight, None, out)


def rotate_and_cache(bench: Bench, tokens: int) -> Call:
    q, k, v = (bench.randn(tokens, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    caches = bench.randn(2, tokens // PAGE_SIZE, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    places, angles = count_to(bench, tokens), bench.randn(tokens, HEAD_DIM).fill_(0.5**0.5)
    return lambda: ops.rotary_embedding_and_cache(
        places, q, k, v, HEAD_DIM, angles, True, places, None, None, "auto", caches[0], caches[1]
    )


def prefill(bench: Bench, length: int, sequences: int = 1, window: int = -1) -> Call:
    tokens = length * sequences
    q, k, v, out = (bench.randn(tokens, n, HEAD_DIM) for n in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    offsets = count_to(bench, tokens + 1, length)
    options = length, length, 0.0, None, True, (window, -1)
    return functools.partial(ops.flash_attn_varlen_func, q, k, v, offsets, offsets, *options, out)


def decode(bench: Bench, length: int, sequences: int = 4) -> Call:
    pages = sequences * length // PAGE_SIZE
    q, out = bench.randn(2, sequences, 1, HEADS, HEAD_DIM)
    k, v = bench.randn(2, pages, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    table = count_to(bench, pages).view(sequences, -1)
    lengths = integers(bench, 1, sequences) + length
    return lambda: ops.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, block_table=table, out=out
    )


def sample(bench: Bench, rows: int = 16, vocabulary: int = 32768, spread: float = 2) -> Call:
    logits, out = bench.randn(rows, vocabulary) * spread, integers(bench, 1, rows)
    p = torch.tensor([0.9])
    return lambda: ops.top_k_top_p_sample_infinilm(logits, None, p, 1, 0, out)


def route(bench: Bench, tokens: int, experts: int = EXPERTS) -> Call:
    logits, weights = (bench.randn(tokens, n, dtype=torch.float32) for n in (experts, TOP_K))
    ids, sources = integers(bench, 1, 2, tokens, TOP_K)
    return lambda: ops.topk_softmax(logits, None, None, True, weights, ids, sources)


def route_in_groups(bench: Bench, experts: int) -> Call:
    """The groups and the choices grow with the experts."""
    tokens, groups, top_k = 512, experts // 2, experts // 4
    scores, weights = (bench.randn(tokens, n, dtype=torch.float32) for n in (experts, top_k))
    bias, ids = torch.zeros(experts, device=bench.device), integers(bench, 1, tokens, top_k)
    return lambda: ops.grouped_topk(
        scores, bias, groups, groups // 2, top_k, True, 1.0, 1, weights, ids
    )


def align(bench: Bench, tokens: int) -> Call:
    ids, room = integers(bench, EXPERTS, tokens, TOP_K), tokens * TOP_K + EXPERTS * 64
    slots, experts, total = (integers(bench, 1, size) for size in (room, room // 64, 1))
    return lambda: ops.moe_align_block_size(ids, None, EXPERTS, 64, slots, experts, total)


def expert_layer(bench: Bench, tokens: int, experts: int = 16) -> Call:
    """Every token chooses expert 0, so that padding each expert to the fullest would show."""
    width, inner = 512, 128
    w1, w2 = bench.randn(experts, 2 * inner, width), bench.randn(experts, width, inner)
    ids = integers(bench, experts, tokens, TOP_K)
    ids[:, 0] = 0
    (x, out), weights = bench.randn(2, tokens, width), torch.rand(ids.shape, device=bench.device)
    return functools.partial(ops.fused_experts, x, w1, w2, weights, ids, out=out)


def cat(bench: Bench, tensors: int) -> Call:
    rows, out = list(bench.randn(tensors, 1, 64)), bench.randn(tensors, 64)
    return lambda: ops.cat(rows, 0, out)


def unbind(bench: Bench, tensors: int, interleaved: bool = False) -> Call:
    source = bench.randn(tensors, 64)
    rows = list(bench.randn(64, tensors).T if interleaved else bench.randn(tensors, 64))
    return lambda: ops.unbind_copy(source, 0, rows)


def small_model(**changes: object) -> TemporaryDirectory[str]:
    """A folder with the config of a narrow model, in which costs beside the arithmetic show."""
    config = PRESETS["smollm2-135m"] | {"vocab_size": 256, "num_hidden_layers": 2}
    config |= {"hidden_size": 128, "intermediate_size": 128}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    folder = TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(config | changes))
    return folder


def generate(bench: Bench, prompt: int = 16, batch: int = 1, answer: int = 1) -> Call:
    """With a sliding window, so that the work is linear in the length."""
    ranks = Ranks(choose_device(bench.device))
    arrays = arrays_for(ranks)
    with small_model(model_type="mistral", sliding_window=64) as folder:
        weights = load_weights(RandomWeights(folder), arrays, ranks)
    prompts = [[1] * prompt] * batch
    return lambda: list(Engine(weights, arrays, ranks, prompts, answer, Sampling()).generate())


def load(bench: Bench, layers: int) -> Call:
    shapes = {"embed_tokens": (256, 128), "norm": (128,)}
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"layers.{layer}.{name}"] = (128,)
        for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
            shapes[f"layers.{layer}.{name}_proj"] = (128, 128)
    tensors = {f"model.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    folder, ranks = small_model(num_hidden_layers=layers), Ranks(choose_device(bench.device))
    save_file(tensors, Path(folder.name, "model.safetensors"))

    def call() -> object:
        return load_weights(Checkpoint(folder.name), arrays_for(ranks), ranks)

    weakref.finalize(call, folder.cleanup)
    return call


WORKLOADS = [
    Workload("add", "tokens", add, 512, 4096),
    Workload("copy", "transposed tokens", transpose, 512, 4096),
    Workload("embedding", "tokens", embedding, 512, 4096),
    Workload("rms_norm", "tokens", rms_norm, 512, 4096),
    Workload("rms_norm", "columns", lambda b, n: rms_norm(b, 512, n), 2048, 8192),
    Workload("softmax", "rows", softmax, 512, 4096),
    Workload("softmax", "columns", lambda b, n: softmax(b, 64, n), 16384, 131072),
    Workload("argmax", "columns", argmax, 16384, 131072),
    Workload("linear", "rows", linear, 64, 2048),
    Workload("linear", "columns", lambda b, n: linear(b, n=n), 2048, 14336),
    Workload("linear", "depth", lambda b, n: linear(b, k=n), 2048, 14336),
    Workload("rotary_embedding_and_cache", "tokens", rotate_and_cache, 512, 4096),
    Workload("flash_attn_varlen_func", "tokens", prefill, 512, 4096, power=2),
    Workload(
        "flash_attn_varlen_func",
        "windowed tokens",
        lambda b, n: prefill(b, n, window=128),
        1024,
        8192,
    ),
    Workload("flash_attn_varlen_func", "sequences", lambda b, n: prefill(b, 16, n), 64, 1024),
    Workload("flash_attn_with_kvcache", "keys", decode, 2048, 16384),
    Workload("flash_attn_with_kvcache", "sequences", lambda b, n: decode(b, 128, n), 64, 512),
    Workload("sampling", "rows", sample, 16, 256),
    Workload("sampling", "tokens", lambda b, n: sample(b, vocabulary=n), 32768, 131072),
    Workload("sampling", "equal tokens", lambda b, n: sample(b, 16, n, 0), 32768, 131072),
    Workload("topk_softmax", "tokens", route, 512, 8192),
    Workload("topk_softmax", "experts", lambda b, n: route(b, 512, n), 256, 256),
    Workload("grouped_topk", "experts", route_in_groups, 256, 256),
    Workload("moe_align_block_size", "tokens", align, 2048, 8192),
    Workload("fused_experts", "tokens", expert_layer, 256, 4096),
    Workload("fused_experts", "experts", lambda b, n: expert_layer(b, 4 * n, n), 32, 128),
    Workload("cat", "tensors", cat, 1000, 1000, on_host=True),
    Workload("unbind_copy", "tensors", unbind, 1000, 1000, on_host=True),
    Workload("unbind_copy", "columns", lambda b, n: unbind(b, n, True), 1000, 1000, on_host=True),
    Workload("generate", "prompt tokens", generate, 2048, 8192, on_host=True),
    Workload("generate", "prompts", lambda b, n: generate(b, batch=n), 32, 32, on_host=True),
    Workload("generate", "new tokens", lambda b, n: generate(b, answer=n), 128, 128, on_host=True),
    Workload("load_weights", "layers", load, 30, 30, on_host=True),
]


def microseconds(bench: Bench, workload: Workload, size: int, copies: int) -> float:
    calls = [workload.prepare(bench, size) for _ in range(copies)]
    on_host = workload.on_host or bench.device == "cpu"
    timer = timing.time_on_host if on_host else timing.time_on_gpu
    return timer(calls, 0.02 if bench.quick else 0.1)


def run(bench: Bench) -> None:
    has_backend = bool(ops.UnbindCopy.active_implementation_indices(bench.device))
    for workload in WORKLOADS:
        size = workload.usual_size(bench.device)
        case = f"{size} {workload.growing}, and {FACTOR}x"
        if not bench.wants(workload.operator, case):
            continue
        if workload.operator == "unbind_copy" and not has_backend:
            continue
        # Ten copies of the small call fill the caches as the large one does.
        usual = microseconds(bench, workload, size, 1 if workload.on_host else FACTOR)
        large = microseconds(bench, workload, FACTOR * size, 1)
        growth = large / usual / FACTOR**workload.power
        times = f"{usual:10.1f} us {large:12.1f} us"
        print(f"{workload.operator:26} {case:32} {times} {growth:6.2f}", flush=True)
