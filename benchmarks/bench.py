"""What a suite measures with: each contender on the same rotating inputs, in one table."""

import dataclasses
import functools
import importlib.util
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks import timing
from infini.ops._records import Cost, records
from infini.ops._records.record import values_of

OURS = "infini"

# Enough inputs to overflow any L2 or L3 cache, but no more calls than a graph times well.
_ROTATED_BYTES = 300e6
_MOST_INPUT_SETS = 64
# Above this, a call is reported by its arithmetic and not by its bytes.
_FLOPS_PER_BYTE = 100
_HEATING_SECONDS = 0.25

CostOf = Callable[..., Cost]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cost_of(operator: str, *names: str, **options: object) -> CostOf:
    """The cost that the operator's record gives, for inputs that have `names` in its schema.

    An input whose name is empty or left out is no argument. `options` are further arguments.
    """

    def cost(*inputs: object) -> Cost:
        arguments = {name: value for name, value in zip(names, inputs, strict=False) if name}
        return records()[operator].cost(values_of(operator, arguments | options))

    return cost


@dataclasses.dataclass
class Result:
    device: str
    operator: str
    case: str
    microseconds: dict[str, float]  # By contender.
    bytes_moved: float = 0
    flops: float = 0
    ceiling: float = 0  # Bytes per second; 0 if not measured.

    def __str__(self) -> str:
        ours = self.microseconds[OURS]
        peers = {name: time for name, time in self.microseconds.items() if name != OURS}
        line = f"{self.operator:24} {self.case:34} {ours:10.2f} us"
        if peers:
            line += f" {min(peers.values()) / ours:6.2f}x"
        if self.flops:
            line += f" {self.flops / ours / 1e6:8.2f} TFLOP/s"
        if self.bytes_moved:
            rate = self.bytes_moved / ours * 1e6
            line += f" {rate / 1e9:7.1f} GB/s"
            line += f" ({rate / self.ceiling:4.0%} of ceiling)" if self.ceiling else ""
        return line + "".join(f" | {name} {time:.2f}" for name, time in peers.items())


@dataclasses.dataclass
class Bench:
    device: str  # "cpu" or "cuda".
    quick: bool = False  # No `torch.compile` peers, no ceilings, and short timings.
    only: str = ""  # A pattern on "operator case".
    results: list[Result] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def ceilings(self) -> dict[str, float]:
        """Bytes per second for "read" and "copy"."""
        ceilings = timing.measure_ceilings(self.device)
        print(", ".join(f"{name} ceiling {rate / 1e9:.1f} GB/s" for name, rate in ceilings.items()))
        return ceilings

    @functools.cached_property
    def has_vllm(self) -> bool:
        """Whether its GPU kernels can be peers. The first caller is told if they cannot."""
        if self.device == "cpu":
            return False
        is_installed = importlib.util.find_spec("vllm") is not None
        if not is_installed:
            print("vLLM is not installed, so its kernels and DeepGEMM are not among the peers.")
        return is_installed

    def ceiling(self, kind: str) -> float:
        """As a `Result` takes it: 0 if `quick`."""
        return 0 if self.quick else self.ceilings[kind]

    def wants(self, operator: str, case: str) -> bool:
        return re.search(self.only, f"{operator} {case}") is not None

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        if self.device != "cpu":
            return torch.randn(shape, dtype=dtype, device=self.device)
        # Drawing hundreds of megabytes on the CPU would take longer than the benchmark.
        count, period = torch.Size(shape).numel(), 65521
        values = torch.randn(min(count, period)).to(dtype)
        return values.repeat(-(-count // period))[:count].view(shape)

    def compiled(self, formula: Callable[..., object]) -> dict[str, Callable[..., object]]:
        """The `torch.compile` peer for `formula`. There is none on the CPU, or if `quick`."""
        if self.quick or self.device == "cpu":
            return {}
        torch.compiler.reset()
        return {"compile": torch.compile(formula, dynamic=False)}

    def compare(
        self,
        operator: str,
        case: str,
        make_inputs: Callable[[], tuple[Any, ...]],
        contenders: Mapping[str, Callable[..., object]],
        check: Callable[..., object],
        cost: CostOf | None = None,
        *,
        ceiling: str = "copy",
        heats: bool = False,
        most_input_sets: int = _MOST_INPUT_SETS,
    ) -> None:
        """Times `contender(*inputs)` for each, after `check(*inputs)` has verified ours.

        Long arithmetic `heats` a GPU to its power limit, where it runs slower. Each contender then
        runs for a while before it is timed, so that none gains from a cooler one before it.
        """
        if not self.wants(operator, case):
            return
        check(*make_inputs())
        inputs = [make_inputs()]
        bytes_moved, flops = cost(*inputs[0]) if cost else Cost(0)
        if flops > _FLOPS_PER_BYTE * bytes_moved:
            bytes_moved = 0
        else:
            flops = 0
        size = sum(x.nbytes for x in inputs[0] if isinstance(x, torch.Tensor))
        while len(inputs) * size < _ROTATED_BYTES and len(inputs) < most_input_sets:
            inputs.append(make_inputs())
        timer = timing.time_on_host if self.device == "cpu" else timing.time_on_gpu
        seconds = 0.02 if self.quick else 0.1
        # There and back, since a GPU slows as it heats and would flatter whoever went first.
        times = dict.fromkeys(contenders, 0.0)
        for name in [*contenders, *reversed(list(contenders))]:
            calls = [functools.partial(contenders[name], *one) for one in inputs]
            if heats:
                timer(calls, _HEATING_SECONDS)
            times[name] += timer(calls, seconds / 2) / 2
        rate = self.ceiling(ceiling) if bytes_moved else 0
        self.record(Result(self.device, operator, case, times, bytes_moved, flops, rate))

    def record(self, result: Result) -> None:
        self.results.append(result)
        print(result, flush=True)
