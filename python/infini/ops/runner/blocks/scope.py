"""What a block is made from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from infini.ops.runner.blocks.state import Stateful
from infini.ops.runner.blocks.weights import Piece, Weights
from infini.ops.runner.checkpoint import Settings
from infini.ops.runner.devices.ranks import Ranks, Share


@dataclass(frozen=True)
class Scope:
    """A place in a model, such as `scope / "model.layers.0" / "mlp"`, which names its tensors."""

    config: Settings
    ranks: Ranks
    prefix: str = ""
    # All the scopes of a model add to the same two.
    weights: Weights = field(default_factory=Weights)
    stateful: list[Stateful] = field(default_factory=list)

    def __truediv__(self, name: str) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def piece(self, name: str, *shares: Share) -> Piece:
        return Piece(self.prefix + name, shares)

    def keep_state(self, block: Stateful) -> None:
        self.stateful.append(block)
