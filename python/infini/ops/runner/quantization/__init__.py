"""Quantized matrices: which modules have one, how it is stored, and loading it packed.

A *method* is a kind of quantization config. It gives each module a *scheme*, which knows the
module's tensors and loads any region of them. Nothing here knows a family or a block.
"""

from collections.abc import Callable
from dataclasses import dataclass

from infini.ops.runner.checkpoint import Settings, Source, renaming_for
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.quantization.compressed_tensors import CompressedTensors
from infini.ops.runner.quantization.fp8 import Fp8
from infini.ops.runner.quantization.gguf import Gguf
from infini.ops.runner.quantization.gptq import Awq, Gptq
from infini.ops.runner.quantization.modelopt import ModelOpt
from infini.ops.runner.quantization.mxfp4 import Mxfp4
from infini.ops.runner.quantization.rounding import UNQUANTIZED, Rounding, in_floats, read_floats
from infini.ops.runner.quantization.scheme import Matrix, Method, Region, Role, Scheme

__all__ = [
    "UNQUANTIZED",
    "Gguf",
    "Matrix",
    "Method",
    "Region",
    "Role",
    "Scheme",
    "in_floats",
    "method_of",
    "read_floats",
]

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gguf": Gguf,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "mxfp4": Mxfp4,
}


@dataclass(frozen=True)
class _Renamed:
    """A method whose config has other names for the modules."""

    method: Method
    rename: Callable[[str], str]

    def scheme(self, module: str, role: Role) -> Scheme | None:
        return self.method.scheme(self.rename(module), role)


def method_of(source: Source, quantize: str | None, device: str) -> Method | None:
    """The checkpoint's own method, or the one that `--quantize` asks for."""
    source.config.require(quantization=None)  # MLX's key.
    settings = source.quantization
    if not settings.values:
        return None if quantize is None else Rounding(quantize, device)
    is_modelopt = settings.has("quantization") or settings.has("quant_algo")
    name = settings.choice("quant_method", (*_METHODS,), "modelopt" if is_modelopt else None)
    if quantize is not None:
        raise RunnerError(
            f"--quantize needs float weights, but {settings.origin} says that these are "
            f"already quantized by {name}: leave the flag out"
        )
    method, rename = _METHODS[name](settings), renaming_for(settings)
    return method if rename is None else _Renamed(method, rename)
