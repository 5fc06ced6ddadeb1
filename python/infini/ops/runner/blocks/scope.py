"""What a block is made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from infini.ops.runner.blocks.state import Stateful
from infini.ops.runner.blocks.weights import Piece, Weights
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.ranks import Ranks, Share
from infini.ops.runner.quantization import Gguf, Method, Role, Scheme


@dataclass(frozen=True)
class Scope:
    """A place in a model, such as `scope / "model.layers.0" / "mlp"`, which names its tensors."""

    config: Settings
    ranks: Ranks
    prefix: str = ""
    quantization: Method | None = None
    # All the scopes of a model add to the same three.
    weights: Weights = field(default_factory=Weights)
    stateful: list[Stateful] = field(default_factory=list)
    recurrent: list[Stateful] = field(default_factory=list)

    def __truediv__(self, name: str) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def with_settings(self, values: Mapping[str, object]) -> Scope:
        return replace(self, config=self.config.with_values(values))

    def piece(self, name: str, *shares: Share) -> Piece:
        return Piece(self.prefix + name, shares)

    def scheme(self, module: str, role: Role) -> Scheme | None:
        """How a module's matrix is quantized, if it is."""
        if self.quantization is None:
            return None
        return self.quantization.scheme(self.prefix + module, role)

    def share(self, width: int) -> Share:
        """This rank's part of a width that may be cut anywhere."""
        if self.quantization is None:
            return self.ranks.aligned_share(width)
        return self.ranks.share_of_blocks(
            width, (256, 128, 32) if isinstance(self.quantization, Gguf) else (128, 32)
        )

    def keep_state(self, block: Stateful, *, recurrent: bool = False) -> None:
        self.stateful.append(block)
        if recurrent:
            self.recurrent.append(block)
