"""`Arrays` from PyTorch, which gives memory and CUDA graphs and does none of the model's work."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from infini import ops
from infini.ops.runner.devices.arrays import Array, Loop, eager_loop, host_memory_bytes


class TorchArrays:
    def __init__(self, device: str) -> None:
        self.device = device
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
        if host.dtype.name in ("bfloat16", "float8_e4m3fn"):  # `from_numpy` knows neither.
            bits = torch.from_numpy(host.view(f"i{host.itemsize}"))
            out.copy_(bits.view(getattr(torch, host.dtype.name)))
        else:
            out.copy_(torch.from_numpy(host))

    def read(self, array: Array) -> NDArray[Any]:
        if array.dtype == torch.bfloat16:
            return self.read(array.view(torch.int16)).view("bfloat16")
        return np.array(array.cpu().numpy())

    def fill_normal(self, out: Array, mean: float, deviation: float, seed: int) -> None:
        out.normal_(mean, deviation, generator=torch.Generator(self._device).manual_seed(seed))

    def row_maxima(self, matrix: Array, out: Array) -> None:
        # `amax` gives a row to one block, and takes 16 us on an H100.
        indices = torch.empty(len(matrix), 1, dtype=torch.int64, device=self._device)
        ops.argmax(matrix, 1, True, indices)
        torch.gather(matrix, 1, indices, out=out[:, None])

    def loop(self, step: Callable[[], None], results: Sequence[Array]) -> Loop:
        return _graph_loop(step, results) if self._on_gpu else eager_loop(step, results)


def _graph_loop(step: Callable[[], None], results: Sequence[torch.Tensor]) -> Loop:
    step()  # Libraries load and communicators connect on first use, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    # The default mode would also forbid the CUDA calls of NCCL's own threads.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    copies = [
        [torch.empty_like(result, device="cpu", pin_memory=True) for result in results]
        for _ in range(2)
    ]
    result_ready = [torch.cuda.Event() for _ in range(2)]

    def launch(index: int) -> None:
        graph.replay()
        for copy, result in zip(copies[index % 2], results, strict=True):
            copy.copy_(result, non_blocking=True)
        result_ready[index % 2].record()

    def loop(count: int) -> Iterator[list[Any]]:
        # A step is queued before the previous one's tokens are read, so the GPU never waits for us.
        if count:
            launch(0)
        for index in range(count):
            if index + 1 < count:
                launch(index + 1)
            result_ready[index % 2].synchronize()
            yield [copy.tolist() for copy in copies[index % 2]]

    return loop
