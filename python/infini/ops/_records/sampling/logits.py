import math

import torch

from infini.ops._records import (
    FLOATS,
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    assert_same_bits,
    extremes,
    poisoned,
    size_bytes,
)
from infini.ops._records.sampling.reference import as_compared
from infini.ops._records.sampling.samplers import random_logits


class Argmax(Record):
    dtypes = (*FLOATS, "float64", "int8", "int16", "int32", "int64", "uint8")

    def sample(self, make: Make) -> Arguments:
        out = make.out(TOKENS, dtype=torch.int64)
        return {"input": make.rows(), "dim": 1, "keepdim": False, "out": out}

    def random(self, draw: Draw) -> Arguments:
        dtype = draw.dtype(self.dtypes)
        x = draw.values([max(size, 1) for size in draw.shape(most_rank=4)], dtype, extremes(dtype))
        dim, keepdim = draw.maybe(draw.dim(x.ndim)), draw.flag()
        out = poisoned(x.argmax(dim, keepdim).shape, torch.int64)
        return {"input": x, "dim": dim, "keepdim": keepdim, "out": out}

    def verify(self, a: Values, r: Values) -> None:
        assert_same_bits(r.out, a.input.argmax(a.dim, a.keepdim).to(a.out.dtype))


def penalized(logits: torch.Tensor, seen: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    x, penalties = logits.double(), penalties.double()[:, None]
    return torch.where(seen, torch.where(x > 0, x / penalties, x * penalties), x)


class ApplyRepetitionPenalties(Record):
    def sample(self, make: Make) -> Arguments:
        masks = make.values(2, TOKENS, WIDTH, dtype=torch.float32) > 0.5
        return {
            "logits": make.rows(),
            "prompt_mask": masks[0],
            "output_mask": masks[1],
            "repetition_penalties": torch.full([TOKENS], 1.5),
            "last_tokens": make.ints(0, 1, 2, 9, 3),
        }

    def random(self, draw: Draw) -> Arguments:
        batch, vocabulary, dtype = draw.size(9), draw.size(least=1), draw.float_dtype()
        masks = torch.rand(2, batch, vocabulary) < 0.3
        return {
            "logits": draw.values((batch, vocabulary), dtype, extremes(dtype)),
            "prompt_mask": masks[0],
            "output_mask": masks[1],
            "repetition_penalties": (torch.rand(batch) + 0.5).to(draw.float_dtype()),
        } | ({"last_tokens": draw.indices([batch], vocabulary)} if draw.flag() else {})

    def verify(self, a: Values, r: Values) -> None:
        recorded = a.output_mask.clone()
        if a.last_tokens is not None:
            recorded[torch.arange(len(recorded)), a.last_tokens.long()] = True
        assert_same_bits(r.output_mask, recorded)
        seen = a.prompt_mask | recorded
        assert_close(r.logits, penalized(a.logits, seen, a.repetition_penalties))

    def cost(self, a: Values) -> Cost:
        return Cost(2 * size_bytes(a.logits) + size_bytes(a.prompt_mask, a.output_mask))


class ApplyPenalties(Record):
    dtypes = (*FLOATS, "float64")

    def only_read(self, arguments: Arguments) -> tuple[str, ...]:
        return ("output_counts",) if arguments.get("last_tokens") is None else ()

    def sample(self, make: Make) -> Arguments:
        marks, counts = make.values(2, TOKENS, WIDTH, dtype=torch.float32)
        return {
            "logits": make.rows(),
            "prompt_mask": marks > 0.5,
            "output_counts": (2 * counts).int().clamp(min=0),
            "repetition": torch.full([TOKENS], 1.5),
            "frequency": torch.tensor([0.25]),
            "presence": torch.tensor([0.5]),
            "last_tokens": make.ints(0, 1, -1, 9, 3),
        }

    def random(self, draw: Draw) -> Arguments:
        batch, vocabulary = shape = draw.size(9), draw.size()
        dtype = draw.float_dtype(torch.float64)
        in_prompt, in_answer = torch.rand(2, *shape) < draw.one_of(0.3, 0.01)

        def penalty(least: float) -> torch.Tensor | None:
            values = least + torch.rand(draw.one_of(1, batch))
            return draw.maybe(values.to(draw.float_dtype(torch.float64)))

        return {
            "logits": draw.values(shape, dtype, (math.nan, math.inf, -math.inf, 0.0)),
            "prompt_mask": draw.maybe(in_prompt),
            "output_counts": torch.randint(1, 5, shape, dtype=torch.int32) * in_answer,
            "repetition": penalty(0.5),
            "frequency": penalty(-0.3),
            "presence": penalty(-0.3),
            "last_tokens": draw.maybe(draw.indices([batch], vocabulary, -1)),
        }

    def verify(self, a: Values, r: Values) -> None:
        counts = a.output_counts
        if a.last_tokens is not None:
            counts = counts + (torch.arange(counts.shape[1]) == a.last_tokens[:, None])
        assert_same_bits(r.output_counts, counts)
        seen = counts > 0 if a.prompt_mask is None else (counts > 0) | a.prompt_mask
        expected = a.logits.double()
        if a.repetition is not None:
            expected = penalized(expected, seen, a.repetition)
        for penalty, times in (a.frequency, counts), (a.presence, counts > 0):
            if penalty is not None:
                expected = expected - penalty.double()[:, None] * times
        assert_close(r.logits, expected, scale=1)
        assert_close(r.logits.cpu()[~seen], a.logits[~seen])

    def cost(self, a: Values) -> Cost:
        """Few logits change."""
        return Cost(size_bytes(a.prompt_mask, a.output_counts))


def forbidden_tokens(bitmask: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Bool, for each row of the mask."""
    bits = bitmask[:, :, None] >> torch.arange(32, device=bitmask.device) & 1
    missing = max(vocabulary - 32 * bitmask.shape[1], 0)
    return torch.nn.functional.pad(bits.flatten(1), (0, missing))[:, :vocabulary] == 0


class ApplyTokenBitmask(Record):
    dtypes = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        bitmask = make.values(3, -(-WIDTH // 32), scale=1e6, dtype=torch.int32)
        return {"logits": make.rows(), "bitmask": bitmask, "indices": make.ints(4, -1, 0)}

    def random(self, draw: Draw) -> Arguments:
        batch, vocabulary, dtype = draw.size(9), draw.size(), draw.float_dtype(torch.float64)
        indices = draw.maybe(draw.indices([draw.size(9)], batch, -1))
        masks = draw.integer(0, batch) if indices is None else len(indices)
        words = max(-(-vocabulary // 32) + draw.one_of(0, 0, -1, 1), 0)
        mixed = draw.values((masks, words), torch.int32)
        return {
            "logits": draw.values((batch, vocabulary), dtype, extremes(dtype)),
            "bitmask": mixed.where(torch.rand(masks, words) < 0.5, mixed >> 31),
            "indices": indices,
        }

    def verify(self, a: Values, r: Values) -> None:
        expected = a.logits.clone()
        for mask, forbidden in enumerate(forbidden_tokens(a.bitmask, a.logits.shape[1])):
            row = mask if a.indices is None else int(a.indices[mask])
            if row != -1:
                expected[row, forbidden] = -math.inf
        assert_same_bits(r.logits, expected)

    def cost(self, a: Values) -> Cost:
        written = int(forbidden_tokens(a.bitmask, a.logits.shape[1]).sum())
        return Cost(size_bytes(a.bitmask) + written * a.logits.element_size())


class TopLogprobs(Record):
    dtypes = (*FLOATS, "float64")

    def functional_keywords(self, a: Values) -> Arguments:
        return {"n": a.values.shape[1]}

    def sample(self, make: Make) -> Arguments:
        return {
            "logits": make.values(TOKENS, WIDTH, scale=3),
            "token_ids": make.ints(0, 1, 2, 9, 3),
            "values": make.out(TOKENS, 7, dtype=torch.float32),
            "indices": make.out(TOKENS, 7, dtype=torch.int32),
            "token_logprobs": make.out(TOKENS, dtype=torch.float32),
            "ranks": make.out(TOKENS, dtype=torch.int32),
        }

    def random(self, draw: Draw) -> Arguments:
        batch = draw.size(5)
        logits = random_logits(draw, batch)
        shape = batch, draw.size(min(logits.shape[1], 1024))
        call: Arguments = {"logits": logits, "values": poisoned(shape, torch.float32)}
        call["indices"] = poisoned(shape, draw.index_dtype())
        if draw.flag():
            call["token_ids"] = draw.indices([batch], logits.shape[1])
            call["token_logprobs"] = draw.maybe(poisoned([batch], torch.float32))
            call["ranks"] = draw.maybe(poisoned([batch], draw.index_dtype()))
        return call

    def verify(self, a: Values, r: Values) -> None:
        logits, logprobs = as_compared(a.logits), a.logits.double().log_softmax(1)
        first = logits.sort(dim=1, descending=True, stable=True)[1][:, : a.values.shape[1]]
        assert_close(r.indices, first)
        assert_close(r.values, logprobs.gather(1, first), scale=1)
        if a.token_logprobs is not None:
            chosen = logprobs.gather(1, a.token_ids.long()[:, None])
            assert_close(r.token_logprobs, chosen[:, 0], scale=1)
        if a.ranks is not None:
            assert_close(r.ranks, (logits >= logits.gather(1, a.token_ids.long()[:, None])).sum(1))
