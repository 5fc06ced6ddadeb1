"""A whole model: the embedding, then blocks that each add to the residual, then the logits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from infini.ops.runner.blocks.config import ModelConfig
from infini.ops.runner.blocks.norm import RmsNorm
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.blocks.state import Capacity, State, new_state
from infini.ops.runner.blocks.step import Buffers, Step
from infini.ops.runner.blocks.vocabulary import Vocabulary
from infini.ops.runner.checkpoint import Source
from infini.ops.runner.devices import Array, Arrays


class Block(Protocol):
    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        """Replaces `buffers.hidden` by what is to be added to the residual, on every rank."""


# The blocks of a layer in order, each under the name of the norm before it.
Layer: TypeAlias = Mapping[str, Block]


class ThenNorm:
    """A block whose result is normalized before it is added to the residual."""

    def __init__(self, block: Block, norm: Scope) -> None:
        self._block, self._norm = block, RmsNorm(norm, norm.config.count("hidden_size"))

    def forward(self, step: Step, buffers: Buffers, state: State) -> None:
        self._block.forward(step, buffers, state)
        self._norm.forward(buffers.hidden, buffers.hidden)


class Multipliers(NamedTuple):
    embedding: float = 1
    residual: float = 1  # Of what each block adds.
    logits: float = 1


class Decoder:
    """`make_layer` gets each layer's scope and index. The model runs once it is loaded."""

    dtype: str

    def __init__(
        self,
        scope: Scope,
        make_layer: Callable[[Scope, int], Layer],
        multipliers: Multipliers | None = None,
    ) -> None:
        scope.config.require(per_layer_config={})
        self.scope, self._multipliers = scope, multipliers or Multipliers()
        self.config = config = ModelConfig.parse(scope.config)
        self.vocabulary = Vocabulary(scope, config.vocab_size, config.hidden_size)
        self.blocks: list[tuple[RmsNorm, Block]] = []
        for index in range(config.num_layers):
            layer = scope / f"model.layers.{index}"
            for norm, block in make_layer(layer, index).items():
                self.blocks.append((RmsNorm(layer / norm, config.hidden_size), block))
        self._final_norm = RmsNorm(scope / "model.norm", config.hidden_size)

    def load(self, source: Source, arrays: Arrays, dtype: str | None = None) -> None:
        self.dtype = dtype or source.dtype()
        self.scope.weights.load(source, arrays, self.dtype, show_progress=self.scope.ranks.is_first)

    def new_state(self, arrays: Arrays, capacity: Capacity) -> State:
        return new_state(self.scope.stateful, arrays, capacity, self.dtype)

    def recurrent_arrays(self, state: State) -> list[Array]:
        """The part of `state` that every pass overwrites, with a row for each sequence.

        A KV cache goes back to an earlier position by itself. These go back only to a copy of
        them, or to the start: a chunk at position 0 begins anew.
        """
        return [array for block in self.scope.recurrent for array in state[block]]

    def new_buffers(self, arrays: Arrays, tokens: int) -> Buffers:
        return Buffers(arrays, self.dtype, tokens, self.config.hidden_size)

    def forward(self, step: Step, buffers: Buffers, state: State, logits: Array | None) -> None:
        """Adds the step's tokens to `state`, and writes `[n, vocab]` logits for the last `n`."""
        hidden, residual = buffers.hidden, buffers.residual
        multipliers = self._multipliers
        self.vocabulary.embed(step.tokens, residual)
        buffers.scale(residual, multipliers.embedding)
        for index, (norm, block) in enumerate(self.blocks):
            if index == 0:
                norm.forward(residual, hidden)
            else:
                norm.add_and_forward(hidden, residual, multipliers.residual)
            block.forward(step, buffers, state)
        if logits is not None:
            self._final_norm.add_and_forward(hidden, residual, multipliers.residual)
            self.vocabulary.logits(hidden[-len(logits) :], logits)
            buffers.scale(logits, multipliers.logits)
