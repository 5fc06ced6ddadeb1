"""What the rest of the runner asks of a checkpoint, whatever its format."""

from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.devices import Array, Arrays

DTYPES = ("float32", "float16", "bfloat16")
FLOATS = ("F64", "F32", "F16", "BF16")
# The quantized types of GGUF that we read, with the weights in a block.
GGUF_BLOCKS = dict.fromkeys(("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"), 32)
GGUF_BLOCKS |= dict.fromkeys(("Q4_K", "Q5_K", "Q6_K", "IQ4_XS"), 256)


class Expected(NamedTuple):
    """A tensor that must be stored. Its dtypes are named as in safetensors, or in GGUF."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    other_shapes: tuple[tuple[int, ...], ...] = ()


# By name. `None` is a tensor that may be stored, and is not read. With a name that ends in a dot,
# it is all the tensors whose names begin so.
Expectations: TypeAlias = dict[str, Expected | None]


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        """Copies a part of a tensor into `out`."""

    def map(self, name: str) -> NDArray[Any]:
        """A tensor of a quantized module as it is stored. Only what is used of it is read."""


class Source(Tensors, Protocol):
    """Where a model comes from. Settings and tensors have the names that transformers uses."""

    config: Settings
    generation: GenerationConfig
    quantization: Settings  # Empty if the weights are floats.

    def text(self) -> Text: ...

    def dtype(self) -> str:
        """The dtype that the config names, or else the one that the weights are stored in."""

    def check(self, expected: Expectations) -> None:
        """Raises unless the tensors are exactly the expected ones."""
