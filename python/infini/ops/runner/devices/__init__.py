"""Where a model runs: its memory and its ranks. PyTorch is imported only where it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from infini.ops.runner.devices.arrays import Array, Arrays, NumpyArrays, upload
from infini.ops.runner.devices.ranks import Ranks, choose_device
from infini.ops.runner.errors import RunnerError

__all__ = [
    "Array",
    "Arrays",
    "NumpyArrays",
    "Ranks",
    "arrays_for",
    "choose_device",
    "join",
    "upload",
]


def arrays_for(ranks: Ranks) -> Arrays:
    """NumPy for one CPU process. PyTorch for a GPU's memory, and for `torch.distributed`."""
    if ranks.device == "cpu" and not ranks.needs_torch:
        return NumpyArrays()
    from infini.ops.runner.devices.torch_arrays import TorchArrays

    return TorchArrays(ranks.device)


@contextmanager
def join(device: str | None, tensor_parallel: bool) -> Iterator[Ranks]:
    if not tensor_parallel:
        yield Ranks(choose_device(device))
        return
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise RunnerError(
            "--tensor-parallel needs a launcher: "
            "torchrun --nproc-per-node N -m infini.ops generate --tensor-parallel"
        )
    from infini.ops.runner.devices.distributed import process_group

    with process_group(choose_device(device, int(os.environ.get("LOCAL_RANK", "0")))) as ranks:
        yield ranks
