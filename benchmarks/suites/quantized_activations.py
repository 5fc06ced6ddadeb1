"""Quantizing activations: alone, after a norm with and without a residual, and after a gate."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu

from benchmarks.bench import OURS, Bench
from infini import ops
from infini.ops import functional
from infini.ops._records import Cost, size_bytes

EPS, GROUP = 1e-6, 128
FP8 = torch.float8_e4m3fn
MODES = [("token", FP8), ("group", FP8), ("static", FP8), ("token", torch.int8)]


@dataclasses.dataclass
class Case:
    """Its methods take `x`, `residual`, `weight`, `out` and `scales`."""

    source: str  # "plain", "norm", "add_norm" or "silu".
    tokens: int
    width: int
    mode: str
    dtype: torch.dtype

    @property
    def operator(self) -> str:
        names = {"plain": "scaled_quant", "silu": "act_and_mul_quant"}
        return names.get(self.source, "rms_norm_quant")

    def __str__(self) -> str:
        dtype = "fp8" if self.dtype == FP8 else "int8"
        residual = " residual" if self.source == "add_norm" else ""
        return f"{self.tokens}x{self.width} {self.mode} {dtype}{residual}"

    def make_inputs(self, bench: Bench) -> tuple[Any, ...]:
        x = bench.randn(self.tokens, self.width * (2 if self.source == "silu" else 1))
        residual = bench.randn(*x.shape) if self.source == "add_norm" else None
        weight = bench.randn(self.width) if "norm" in self.source else None
        granularity = "tensor" if self.mode == "static" else self.mode
        outputs = functional.scaled_quant(
            x[:, : self.width], dtype=self.dtype, granularity=granularity
        )
        return x, residual, weight, *outputs

    def cost(self, x: Tensor, residual: Tensor | None, *others: Tensor) -> Cost:
        return Cost(size_bytes(x, residual, residual, *others))

    def ours(
        self, x: Tensor, residual: Tensor, weight: Tensor, out: Tensor, scales: Tensor
    ) -> None:
        scale, scale_out = (scales, None) if self.mode == "static" else (None, scales)
        if self.source == "plain":
            ops.scaled_quant(x, scale, None, out, scale_out)
        elif self.source == "silu":
            ops.act_and_mul_quant(x, scale, None, "silu", out, scale_out)
        else:
            ops.rms_norm_quant(x, residual, weight, scale, None, EPS, out, scale_out)

    def formula(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, _: Tensor, scales: Tensor
    ) -> tuple[Tensor, ...]:
        """The quantized values, their scales, and any new residual."""
        sums = () if residual is None else (x := x + residual,)
        if weight is not None:
            x = rms_norm(x, weight.shape, weight, EPS)
        if self.source == "silu":
            x = silu(x[:, : self.width]) * x[:, self.width :]
        size = GROUP if self.mode == "group" else self.width
        groups = pad(x.float(), (0, -self.width % size)).unflatten(1, (-1, size))
        largest = 448 if self.dtype == FP8 else 127
        if self.mode != "static":
            scales = groups.abs().amax(-1).clamp(min=1e-10) / largest
        values = (groups * (1 / scales[..., None])).flatten(1)[:, : self.width]
        values = values if self.dtype == FP8 else values.round()
        return values.clamp(-largest, largest).to(self.dtype), scales, *sums

    def check(self, *tensors: Tensor) -> None:
        values, scales, *_ = self.formula(*tensors)
        self.ours(*tensors)
        # The formula rounds a gate twice, which can cost one step of fp8 or three of int8.
        torch.testing.assert_close(tensors[-1], scales, rtol=2**-6, atol=0)
        torch.testing.assert_close(tensors[-2].float(), values.float(), rtol=2**-3, atol=3)

    def vllm_peer(self, vllm: Any) -> Callable[..., object] | None:
        """The same call in `vllm._custom_ops`, where it has one."""
        mode, dtype = self.mode, self.dtype
        if self.source == "plain" and mode == "static":
            return lambda x, _r, _w, _out, scale: vllm.scaled_fp8_quant(x, scale)
        if self.source == "plain" and mode == "token":
            if dtype == torch.int8:
                return lambda x, *_: vllm.scaled_int8_quant(x)
            return lambda x, *_: vllm.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        if "norm" in self.source and mode == "token":
            return lambda x, r, w, *_: vllm.rms_norm_dynamic_per_token_quant(
                x, w, EPS, dtype, None, r
            )
        if self.source == "plain" or mode != "group" or self.width % GROUP:
            return None
        if self.source == "silu":
            return lambda x, *_: vllm.silu_and_mul_per_block_quant(x, GROUP, dtype, None, True)
        return lambda x, r, w, *_: vllm.rms_norm_per_block_quant(
            x, w, EPS, dtype, [1, GROUP], None, r, True
        )


def compare(bench: Bench, case: Case) -> None:
    contenders: dict[str, Callable[..., object]] = {OURS: case.ours}
    contenders |= bench.compiled(case.formula) or {"eager": case.formula}
    if bench.has_vllm and (peer := case.vllm_peer(importlib.import_module("vllm._custom_ops"))):
        contenders["vllm"] = peer
    make_inputs = functools.partial(case.make_inputs, bench)
    bench.compare(case.operator, str(case), make_inputs, contenders, case.check, case.cost)


def cases(device: str) -> list[Case]:
    shapes = [(1, 4096), (512, 4096)]
    if device != "cpu":
        shapes = [(tokens, width) for tokens in (1, 64) for width in (4096, 14336)]
        shapes += [(8192, width) for width in (2880, 3584, 4096, 7168, 14336)]
    sources = "plain", "norm", "add_norm", "silu"
    return [Case(source, *shape, *mode) for source in sources for shape in shapes for mode in MODES]


def run(bench: Bench) -> None:
    for case in cases(bench.device):
        compare(bench, case)
