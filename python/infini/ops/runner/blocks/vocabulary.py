"""From tokens to the hidden size, and back to logits. A rank holds some columns of both tables."""

from infini import ops
from infini.ops.runner.blocks.linear import Linear
from infini.ops.runner.blocks.scope import Scope
from infini.ops.runner.devices.arrays import Array
from infini.ops.runner.devices.ranks import Share


class Vocabulary:
    def __init__(self, scope: Scope, vocab_size: int, hidden_size: int) -> None:
        scope.config.require(final_logit_softcapping=None)
        rows, columns = Share.all(vocab_size), scope.share(hidden_size)
        self._ranks, self._columns = scope.ranks, columns.index
        self.embedding = Linear(
            scope, columns, {"model.embed_tokens": rows}, role="embedding"
        ).weight
        self.head = Linear(scope, columns, {"lm_head": rows}, role="head")
        if scope.config.flag("tie_word_embeddings"):
            scope.weights.tie(self.embedding, self.head.weight)

    def embed(self, tokens: Array, out: Array) -> None:
        if self._ranks.size > 1:
            ops.fill(out, 0, out)
        ((table, format, _),) = self.embedding.matrices
        if format is None:
            ops.embedding(table, tokens, out[:, self._columns])
        else:
            ops.dequantize(table, tokens, format, out[:, self._columns])
        self._ranks.sum(out)

    def logits(self, hidden: Array, out: Array) -> None:
        self.head.forward(hidden[:, self._columns], out)
        self._ranks.sum(out)
