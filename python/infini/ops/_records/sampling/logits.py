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
