"""`quantized_linear` in each tuned format, with int4 beside the kernels that people deploy."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of
from benchmarks.suites.product.dense import LLAMA, QWEN, assert_near
from infini import ops
from infini.ops import _core, functional

GROUP_SIZE = 128
INT4 = f"int4_g{GROUP_SIZE}_bf16"
OTHER_FORMATS = ("mxfp4", "nvfp4", "q4_0", "q4_k", "int8_g0_bf16", "fp8", "q8_0")
GPT_OSS = (5120, 2880)
MANY_ROWS = 4096
# With more, these peers take twice as long as the others, or longer.
MOST_ROWS = {"torch": 16, "marlin": 256}


class Peer(NamedTuple):
    weights: tuple[Tensor, ...]
    multiply: Callable[..., Tensor]  # Takes the input, and then the weights.


def random_packed(bench: Bench, format: str, n: int, k: int) -> Tensor:
    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=bench.device)

    pack = functools.partial(functional.pack_weight, format=format, k=k)
    if format == "mxfp4":
        packed = pack(draw(0, 256, n, k // 2), draw(118, 122, n, k // 32), source="plain")
    elif format == "nvfp4":
        scales = draw(40, 72, n, k // 16).view(torch.float8_e4m3fn)
        overall = torch.full((1,), 0.01, device=bench.device)
        packed = pack(draw(0, 256, n, k // 2), scales, None, None, overall, source="plain")
    elif format == "q4_k":
        blocks = draw(0, 256, n, k // 256, 144)
        blocks[..., 1:4:2] = 16  # The high bytes of its two fp16 scales.
        packed = pack(blocks.flatten(1), source="gguf")
    else:
        packed = functional.quantize_weight(bench.randn(n, k) / 64, format)
    return cast(Tensor, packed)


def gptq_words(codes: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, device=codes.device)
    return (codes.view(len(codes), -1, 8).long() << shifts).sum(-1).int().T.contiguous()


def torch_peer(codes: Tensor, scales: Tensor) -> Peer:
    weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    with_zeros = torch.stack((scales, torch.zeros_like(scales)), -1)
    return Peer(
        (weight, with_zeros), lambda x, w, s: torch._weight_int4pack_mm(x, w, GROUP_SIZE, s)
    )


def vllm_peers(codes: Tensor, scales: Tensor) -> dict[str, Peer]:
    kernels = importlib.import_module("vllm._custom_ops")
    marlin = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    int4 = importlib.import_module("vllm.scalar_type").scalar_types.uint4b8
    (n, k), words = codes.shape, gptq_words(codes)
    workspace = marlin.marlin_make_workspace_new(codes.device)

    def run_marlin(x: Tensor, w: Tensor, s: Tensor) -> Any:
        arguments = x, None, w, None, s, *[None] * 5, workspace, int4, len(x), n, k
        return kernels.marlin_gemm(*arguments, use_fp32_reduce=True)

    def run_machete(x: Tensor, w: Tensor, s: Tensor) -> Any:
        return kernels.machete_mm(x, w, int4, None, s, None, GROUP_SIZE)

    for_marlin = kernels.gptq_marlin_repack(words, words.new_empty(0), k, n, 4)
    peers = {
        "marlin": Peer(
            (for_marlin, marlin.marlin_permute_scales(scales, k, n, GROUP_SIZE)), run_marlin
        )
    }
    if torch.cuda.get_device_capability()[0] == 9:
        columns = words.T.contiguous().T
        for_machete = kernels.machete_prepack_B(columns, scales.dtype, int4, scales.dtype)
        peers["machete"] = Peer((for_machete, scales), run_machete)
    return peers


def int4_with_peers(bench: Bench, n: int, k: int) -> tuple[Tensor, dict[str, Peer]]:
    """One random weight, as each kernel packs it."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=bench.device)
    scales = (bench.randn(-(-k // GROUP_SIZE), n).abs() + 1) / 256
    packed = functional.pack_weight(gptq_words(codes), scales, source="gptq", format=INT4, k=k)
    dense = functional.dequantize(packed, format=INT4, k=k, dtype=torch.bfloat16)
    if bench.device == "cpu":
        return packed, {"own bf16": Peer((dense,), functional.linear)}
    peers = {"cublas bf16": Peer((dense,), torch.nn.functional.linear)}
    if k % GROUP_SIZE == 0:
        peers["torch"] = torch_peer(codes, scales)
        peers |= vllm_peers(codes, scales) if bench.has_vllm else {}
    return packed, peers


def compare(
    bench: Bench, case: str, rows: int, k: int, format: str, packed: Tensor, peers: dict[str, Peer]
) -> None:
    def make_inputs() -> tuple[Any, ...]:
        # In a dict, the peers' copies do not count as memory that ours rotates through.
        copies = {name: [x.clone() for x in peer.weights] for name, peer in peers.items()}
        return bench.randn(rows, k), packed.clone(), bench.randn(rows, len(packed)), copies

    def ours(x: Tensor, packed: Tensor, out: Tensor, _: Any) -> None:
        ops.quantized_linear(x, packed, None, None, format, out)

    def theirs(name: str, x: Tensor, _: Tensor, __: Tensor, copies: Any) -> Tensor:
        return peers[name].multiply(x, *copies[name])

    def check(x: Tensor, packed: Tensor, out: Tensor, copies: Any) -> None:
        expected = x.float() @ functional.dequantize(packed, format=format, k=k).T
        ours(x, packed, out, copies)
        for result in (out, *(theirs(name, x, packed, out, copies) for name in peers)):
            assert_near(result, expected)

    bench.compare(
        "quantized_linear",
        case,
        make_inputs,
        {OURS: ours} | {name: functools.partial(theirs, name) for name in peers},
        check,
        cost_of("quantized_linear", "input", "packed", "out"),
        ceiling="read",
        heats=rows >= MANY_ROWS,
    )


def run_int4(bench: Bench, n: int, k: int) -> None:
    weights = functools.cache(lambda: int4_with_peers(bench, n, k))
    for rows in (1, 16, 512) if bench.device == "cpu" else (1, 16, 64, 256, MANY_ROWS):
        case = f"m{rows} n{n} k{k} int4"
        if bench.wants("quantized_linear", case):
            packed, peers = weights()
            peers = {name: peers[name] for name in peers if rows <= MOST_ROWS.get(name, rows)}
            compare(bench, case, rows, k, INT4, packed, peers)

    if bench.device == "cpu" or _core.active_level(bench.device, 0) != "sm90":
        return
    _core.force_level(bench.device, "sm80")
    for rows in (1, 16, 64):
        case = f"m{rows} n{n} k{k} int4 sm80"
        if bench.wants("quantized_linear", case):
            packed, peers = weights()
            compare(
                bench, case, rows, k, INT4, packed, {p: peers[p] for p in peers if p == "marlin"}
            )
    _core.force_level(bench.device, None)


def run(bench: Bench) -> None:
    if bench.device == "cpu":
        run_int4(bench, *LLAMA[1])
        return
    for n, k in (*LLAMA, *QWEN, GPT_OSS):
        run_int4(bench, n, k)
    for format, rows, (n, k) in itertools.product(OTHER_FORMATS, (1, 16, 64), LLAMA):
        case = f"m{rows} n{n} k{k} {format}"
        if bench.wants("quantized_linear", case):
            compare(bench, case, rows, k, format, random_packed(bench, format, n, k), {})
