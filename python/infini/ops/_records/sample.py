"""The tensors that a sample call is made of."""

import torch

from infini.ops._records.device import TorchDevice
from infini.ops._records.tensors import poisoned

# Neither is a whole number of tiles or vectors.
TOKENS, WIDTH = 5, 328
HEADS, KV_HEADS, HEAD_DIM, PAGES, PAGE_SIZE = 4, 2, 64, 6, 16


class Make:
    """Gives the same values each time, in `dtype` unless another is named."""

    def __init__(self, dtype: str, device: TorchDevice) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        # The one under test, whose `run` makes bytes whose layout depends on the platform.
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def values(
        self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Normal numbers; as integers, small ones."""
        dtype = dtype or self.dtype
        values = scale * torch.randn(shape, generator=self._generator)
        if dtype == torch.bool:
            return values > 0
        if not (dtype.is_floating_point or dtype.is_complex):
            values = (20 * values).long()
        return values.to(dtype)

    def rows(self) -> torch.Tensor:
        return self.values(TOKENS, WIDTH)

    def padded_rows(self) -> torch.Tensor:
        """`[TOKENS, WIDTH]`, with a gap after each row."""
        return self.values(TOKENS, WIDTH + 3)[:, 1:-2]

    def out(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return poisoned(shape, dtype or self.dtype)

    def ints(self, *values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32)
