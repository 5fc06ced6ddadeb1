"""`Ranks` over `torch.distributed`: NCCL between GPUs, gloo between CPUs."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from infini.ops.runner.devices.ranks import Ranks
from infini.ops.runner.errors import RunnerError


@contextmanager
def _talking_to_other_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Those frames hold the process group, whose threads end only once nothing does.
        traceback.clear_frames(error.__traceback__)
        cause = str(error).partition("\n")[0]
        raise RunnerError(f"lost contact with another rank: {cause}") from error


class DistributedRanks(Ranks):
    needs_torch = True

    def sum(self, array: Any) -> None:
        with _talking_to_other_ranks():
            distributed.all_reduce(array)

    def broadcast(self, array: Any) -> None:
        with _talking_to_other_ranks():
            distributed.broadcast(array, src=0)


@contextmanager
def process_group(device: str) -> Iterator[Ranks]:
    """Joins the ranks that the launcher's environment describes."""
    with _talking_to_other_ranks():
        if device == "cpu":
            distributed.init_process_group("gloo")
        else:
            distributed.init_process_group("nccl", device_id=torch.device(device))
    try:
        yield DistributedRanks(device, distributed.get_rank(), distributed.get_world_size())
    except BaseException:
        # A thread of gloo's that frees a tensor while Python exits would abort the process. NCCL
        # is left as it is, since it would wait for ranks that are stuck or gone.
        if device == "cpu":
            distributed.destroy_process_group()
        raise
    gc.collect()  # NCCL waits for every CUDA graph that holds one of its calls to be freed.
    distributed.destroy_process_group()
