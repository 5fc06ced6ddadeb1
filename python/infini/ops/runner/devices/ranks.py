"""The processes that share a model, and the device of this one."""

import itertools
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from infini.ops import _core
from infini.ops.runner.errors import RunnerError


@dataclass(frozen=True)
class Share:
    """The part of a dimension that one rank holds."""

    whole: int
    held: range

    @staticmethod
    def all(size: int) -> "Share":
        return Share(size, range(size))

    @staticmethod
    def side_by_side(*shares: "Share") -> "list[Share]":
        """The same parts, of one dimension that is theirs joined."""
        *starts, whole = itertools.accumulate((share.whole for share in shares), initial=0)
        return [
            Share(whole, range(start + share.held.start, start + share.held.stop))
            for start, share in zip(starts, shares, strict=True)
        ]

    @property
    def size(self) -> int:
        return len(self.held)

    @property
    def index(self) -> slice:
        return slice(self.held.start, self.held.stop)


@dataclass(frozen=True)
class Ranks:
    """One process alone. `DistributedRanks` has the same methods for several."""

    needs_torch: ClassVar[bool] = False

    device: str = "cpu"
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def require_one_each(self, count: int, what: str) -> None:
        if self.size > count:
            raise RunnerError(f"{self.size} ranks cannot share {count} {what}")

    def share(self, count: int, unit: int = 1) -> Share:
        """This rank's part of `count` items, each `unit` long. Parts differ by at most one item."""
        first, end = count * self.rank // self.size, count * (self.rank + 1) // self.size
        return Share(count * unit, range(first * unit, end * unit))

    def aligned_share(self, width: int) -> Share:
        """Cuts at multiples of 64 where it can, so that the kernels keep their vector loads."""
        unit = 64 if width % 64 == 0 and width >= 64 * self.size else 1
        return self.share(width // unit, unit)

    def share_of_blocks(self, width: int, units: tuple[int, ...]) -> Share:
        """Cuts between blocks of the first size that gives each rank one. The last may be short."""
        for unit in units:
            if (blocks := -(-width // unit)) >= self.size:
                held = self.share(blocks, unit).held
                return Share(width, range(held.start, min(held.stop, width)))
        return self.share(width)

    def sum(self, array: Any) -> None:
        """Replaces `array` by its sum over the ranks."""

    def broadcast(self, array: Any) -> None:
        """Replaces `array` by the first rank's."""


def _why_no_gpu(index: int) -> str | None:
    # Not `active_implementation_indices`, which would load PyTorch to list its slots too.
    if not _core.device_count("cuda"):
        return "this build has no GPU kernels, or the machine no GPU (see the info command)"
    try:
        import torch
    except ImportError:
        return "the runner takes GPU memory from PyTorch, which is not installed"
    if index >= torch.cuda.device_count():
        return f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
    return None


def choose_device(requested: str | None, default_index: int = 0) -> str:
    """Returns `cpu` or `cuda:N`."""
    if requested is None:
        return "cpu" if _why_no_gpu(0) else choose_device("cuda", default_index)
    if requested == "cpu":
        return "cpu"
    match = re.fullmatch(r"(?:cuda|nvidia)(?::(\d+))?", requested)
    if match is None:
        raise RunnerError(f"--device must be cpu, cuda or cuda:N, got {requested!r}")
    index = int(match[1] or default_index)
    if cause := _why_no_gpu(index):
        raise RunnerError(f"cannot run on cuda:{index}: {cause}")
    return f"cuda:{index}"
