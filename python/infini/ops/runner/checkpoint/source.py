"""What the rest of the runner asks of a checkpoint, whatever its format."""

from typing import Protocol

from infini.ops.runner.checkpoint.generation import GenerationConfig
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.text import Text
from infini.ops.runner.devices import Array, Arrays

DTYPES = ("float32", "float16", "bfloat16")

Shapes = dict[str, tuple[int, ...]]


class Source(Protocol):
    """Where a model comes from. Settings and tensors have the names that transformers uses."""

    config: Settings
    generation: GenerationConfig

    def text(self) -> Text: ...

    def dtype(self) -> str:
        """The dtype that the config names, or else the one that the weights are stored in."""

    def has(self, name: str) -> bool: ...

    def check(self, expected: Shapes) -> None:
        """Raises unless the tensors are exactly the expected ones."""

    def read(self, name: str, part: tuple[slice, ...], arrays: Arrays, out: Array) -> None:
        """Copies a part of a tensor into `out`."""
