import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    poisoned,
    require,
)
from infini.ops._records.sampling.reference import SLACK, of_row, philox

_DRAFTS = 3


def _random_words(a: Values, row: int, place: int) -> list[int]:
    step = (of_row(a.offset, row) + place) % 2**64
    return philox(of_row(a.seed, row) % 2**64, step + ((row if len(a.seed) == 1 else 0) << 64))


def _kept_and_weights(a: Values, row: int) -> tuple[list[int], torch.Tensor]:
    """The drafts that stay, and what the next token is drawn from."""
    drafts, p = a.draft_token_ids[row].tolist(), a.target_probs[row].double()
    for place, token in enumerate([*drafts, -1]):
        if token == -1:
            break
        if a.draft_probs is None:
            q = (torch.arange(p.shape[1]) == token).double()
        else:
            q = a.draft_probs[row, place].double()
        if not _random_words(a, row, place)[0] / 2**32 * q[token] < p[place, token]:
            residual = (p[place] - q).clamp(min=0)
            return drafts[:place], residual if residual.any() else p[place]
    return drafts[:place], p[place]


class ChainSpeculativeSampling(Record):
    dtypes = ("float32",)

    def sample(self, make: Make) -> Arguments:
        logits, noise = make.values(2, TOKENS, _DRAFTS + 1, WIDTH, dtype=torch.float32)
        draft = (3 * logits + noise / 2)[:, :_DRAFTS].softmax(2)
        return {
            "draft_probs": draft,
            "draft_token_ids": draft.argmax(2).int(),
            "target_probs": (3 * logits).softmax(2).to(make.dtype),
            "seed": torch.tensor([11]),
            "offset": torch.tensor([0]),
            "out": make.out(TOKENS, _DRAFTS + 1, dtype=torch.int32),
            "num_accepted_tokens": make.out(TOKENS, dtype=torch.int32),
        }

    def random(self, draw: Draw) -> Arguments:
        batch, drafts = draw.size(5), draw.size(5)
        vocabulary = draw.one_of(draw.size(least=1), 4100)
        logits = draw.one_of(1, 8) * torch.randn(batch, drafts + 1, vocabulary)
        logits[:, :, 1:][torch.rand(batch, drafts + 1, vocabulary - 1) < 0.3] = -torch.inf
        draft = (logits + draw.one_of(0.5, 0) * torch.randn_like(logits))[:, :drafts].softmax(2)
        ids = draw.indices([batch, drafts], vocabulary, -1)
        ids = ids.where(torch.rand(batch, drafts) < 0.2, draft.argmax(2).to(ids.dtype))
        return {
            "draft_probs": draw.maybe(draft),
            "draft_token_ids": ids,
            "target_probs": logits.softmax(2),
            "seed": draw.values([draw.one_of(1, batch)], torch.int64),
            "offset": draw.values([draw.one_of(1, batch)], torch.int64),
            "out": poisoned([batch, drafts + 1], draw.index_dtype()),
            "num_accepted_tokens": poisoned([batch], draw.index_dtype()),
        }

    def verify(self, a: Values, r: Values) -> None:
        for row, tokens in enumerate(r.out.tolist()):
            kept, weights = _kept_and_weights(a, row)
            count, drawn = int(r.num_accepted_tokens[row]), tokens[len(kept)]
            require(count == len(kept) + 1, f"row {row} counts {count}, and keeps {kept}")
            expected = [*kept, drawn] + [-1] * (len(tokens) - count)
            require(tokens == expected, f"row {row} holds {tokens}, and keeps {kept}")
            require(0 <= drawn < len(weights) and weights[drawn] > 0, f"row {row} drew {drawn}")
            words = _random_words(a, row, len(kept))
            goal = (words[2] + (words[3] << 32)) / 2**64
            before, through = (weights[:end].sum() / weights.sum() for end in (drawn, drawn + 1))
            require(before - SLACK <= goal <= through + SLACK, f"row {row} drew {drawn} for {goal}")

    def cost(self, a: Values) -> Cost:
        """One row of each distribution."""
        batch, _, vocabulary = a.target_probs.shape
        return Cost(4 * batch * vocabulary * (1 if a.draft_probs is None else 2))
