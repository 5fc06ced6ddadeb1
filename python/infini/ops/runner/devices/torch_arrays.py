"""`Arrays` from PyTorch, which gives memory and CUDA graphs here and does no arithmetic."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from infini.ops.runner.devices.arrays import Array, Loop, eager_loop, host_memory_bytes


class TorchArrays:
    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self.prefill_chunk = 4096 if self._on_gpu else 512
        if self._on_gpu and self._device.index is not None:
            torch.cuda.set_device(self._device)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        try:
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"no room on {self._device} for {dtype} {list(shape)}") from error

    def free_bytes(self) -> int:
        if not self._on_gpu:
            return host_memory_bytes()
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    def write(self, out: Array, values: ArrayLike) -> None:
        host = np.asarray(values)
        if host.dtype.name == "bfloat16":  # `from_numpy` does not know it.
            out.copy_(torch.from_numpy(host.view(np.int16)).view(torch.bfloat16))
        else:
            out.copy_(torch.from_numpy(host))

    def read(self, array: Array) -> NDArray[Any]:
        if array.dtype == torch.bfloat16:
            return self.read(array.view(torch.int16)).view("bfloat16")
        return np.array(array.cpu().numpy())

    def fill_normal(self, out: Array, mean: float, deviation: float, seed: int) -> None:
        out.normal_(mean, deviation, generator=torch.Generator(self._device).manual_seed(seed))

    def loop(self, step: Callable[[], None], tokens: Array) -> Loop:
        return _graph_loop(step, tokens) if self._on_gpu else eager_loop(step, tokens)


def _graph_loop(step: Callable[[], None], tokens: torch.Tensor) -> Loop:
    step()  # Libraries load and communicators connect on first use, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    # The default mode would also forbid the CUDA calls of NCCL's own threads.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    results = [torch.empty_like(tokens, device="cpu", pin_memory=True) for _ in range(2)]
    result_ready = [torch.cuda.Event() for _ in range(2)]

    def launch(index: int) -> None:
        graph.replay()
        results[index % 2].copy_(tokens, non_blocking=True)
        result_ready[index % 2].record()

    def loop(count: int) -> Iterator[list[int]]:
        # A step is queued before the previous one's tokens are read, so the GPU never waits for us.
        if count:
            launch(0)
        for index in range(count):
            if index + 1 < count:
                launch(index + 1)
            result_ready[index % 2].synchronize()
            yield results[index % 2].tolist()

    return loop
