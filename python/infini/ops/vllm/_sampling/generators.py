"""Seeds and offsets from the `torch.Generator`s of vLLM's first model runner.

A GPU's generator is a Philox seed and an offset, counted in words. A draw takes one block of four
words, as PyTorch's kernels do, so the two never use the same bits. The runner relies on that size:
it winds a request's generator back by four after each chunk of a prompt that yields no token.
"""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

_WORDS_IN_BLOCK = 4
# Requests without a seed share the engine's, and each row starts this many blocks after the last.
_ROW_SPACING = 1 << 40


class CpuGenerator(torch.Generator):
    """Has the offset that PyTorch's generator for the CPU lacks."""

    _offset = 0

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "CpuGenerator":
        self._offset = offset
        return self


def advance(generator: torch.Generator, draws: int) -> None:
    generator.set_offset(generator.get_offset() + draws * _WORDS_IN_BLOCK)


def _take_block(generator: torch.Generator) -> tuple[int, int]:
    """A seed, and the number of a block of it that has not been used."""
    if generator.device.type == "cpu" and not isinstance(generator, CpuGenerator):
        return int(torch.randint(2**62, (), generator=generator)), 0
    block = generator.get_offset() // _WORDS_IN_BLOCK
    advance(generator, 1)
    return generator.initial_seed(), block


def take_streams(
    generators: dict[int, torch.Generator], rows: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's seed and offset for one draw. `generators` has those of the seeded rows."""
    on_cpu = device.type == "cpu"
    shared = torch.default_generator if on_cpu else torch.cuda.default_generators[device.index]
    streams = np.empty((2, rows), np.uint64)
    streams[0], streams[1] = _take_block(shared)
    streams[1] += np.arange(1, rows + 1, dtype=np.uint64) * _ROW_SPACING
    for row, generator in generators.items():
        streams[0, row], streams[1, row] = _take_block(generator)
    seeds, offsets = async_tensor_h2d(streams.view(np.int64), device).unbind()
    return seeds, offsets
