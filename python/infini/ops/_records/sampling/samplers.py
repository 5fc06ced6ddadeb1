import abc
from typing import ClassVar

import torch

from infini.ops._records import (
    FLOATS,
    TOKENS,
    WIDTH,
    Arguments,
    Draw,
    Make,
    Record,
    Values,
    poisoned,
    require,
)
from infini.ops._records.sampling.reference import (
    Distribution,
    assert_is_filtered,
    of_row,
    roundings,
    uniforms,
)
from infini.ops._records.softmax.softmax import MASKS


def random_logits(draw: Draw, batch: int) -> torch.Tensor:
    shape = batch, draw.one_of(draw.size(least=1), draw.size(least=1), 8200)
    logits = draw.values(shape, draw.float_dtype(torch.float64), MASKS) * draw.one_of(1, 5, 0.01)
    logits[:, draw.integer(0, shape[1] - 1)] = 0.5  # Every row has a softmax.
    return logits


def _stream(draw: Draw) -> Arguments:
    return {"seed": draw.integer(0, 2**63 - 1), "offset": draw.integer(0, 2**40)}


def _filters(draw: Draw, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    k = draw.indices([draw.one_of(1, batch)], draw.one_of(5, 60, 2000), -1)
    return k, 1.1 * torch.rand(draw.one_of(1, batch))


def _min_p_and_temperature(draw: Draw, batch: int) -> Arguments:
    min_p = (1.1 * torch.rand(draw.one_of(1, batch))) ** 4
    temperature = (0.3 + torch.rand(draw.one_of(1, batch))).to(draw.float_dtype(torch.float64))
    return {"min_p": draw.maybe(min_p), "temperature": draw.maybe(temperature)}


def _rows(a: Values, row: int) -> list[Distribution]:
    return roundings(a.logits[row], of_row(a.temperature, row), of_row(a.min_p, row))


class _Sampler(Record):
    dtypes = (*FLOATS, "float64")
    filters: ClassVar[tuple[str, str]] = "k", "p"

    def sample(self, make: Make) -> Arguments:
        return {
            "logits": make.values(TOKENS, WIDTH, scale=3),
            self.filters[0]: make.ints(20),
            self.filters[1]: torch.tensor([0.9]),
            "out": make.out(TOKENS, dtype=torch.int32),
        }

    def random(self, draw: Draw) -> Arguments:
        batch = draw.size(5)
        k, p = _filters(draw, batch)
        return {
            "logits": random_logits(draw, batch),
            self.filters[0]: k,
            self.filters[1]: p,
            "out": poisoned([batch], torch.int32),
        }

    def verify(self, a: Values, r: Values) -> None:
        for row, token in enumerate(r.out.tolist()):
            k, p = (of_row(getattr(a, name), row) for name in self.filters)
            tokens = self.possible_tokens(a, row, k, p)
            require(token in tokens, f"row {row} drew {token}, expected one of {tokens[:8]}")

    @abc.abstractmethod
    def possible_tokens(self, a: Values, row: int, k: int, p: float) -> list[int]: ...


class TopKTopPSampler(_Sampler):
    def possible_tokens(self, a: Values, row: int, k: int, p: float) -> list[int]:
        probabilities = Distribution(a.logits[row]).probabilities(k, p + 1e-5)
        return [int(token) for token in probabilities.nonzero()[0]]


class TopKTopPSampleInfinilm(_Sampler):
    def sample(self, make: Make) -> Arguments:
        return super().sample(make) | {"seed": 11, "offset": 0}

    def random(self, draw: Draw) -> Arguments:
        call, stream = super().random(draw), _stream(draw)
        if draw.flag():
            stream = {name: torch.tensor([value]) for name, value in stream.items()}
            if draw.flag():
                stream |= _min_p_and_temperature(draw, len(call["out"]))
        return call | stream

    def possible_tokens(self, a: Values, row: int, k: int, p: float) -> list[int]:
        numbers = uniforms(of_row(a.seed, row), of_row(a.offset, row), row)
        return [token for rounding in _rows(a, row) for token in rounding.draws(numbers, k, p)]


class TopKTopPSamplingFromLogits(_Sampler):
    filters = "top_k", "top_p"
    _IGNORED: ClassVar[Arguments] = {"deterministic": True, "check_nan": False}

    def sample(self, make: Make) -> Arguments:
        options = {"filter_apply_order": "joint", "seed": 11, "offset": 0}
        return super().sample(make) | self._IGNORED | options

    def random(self, draw: Draw) -> Arguments:
        order = {"filter_apply_order": draw.one_of("top_k_first", "joint")}
        return super().random(draw) | self._IGNORED | order | _stream(draw)

    def possible_tokens(self, a: Values, row: int, k: int, p: float) -> list[int]:
        joint = a.filter_apply_order == "joint"
        return Distribution(a.logits[row]).draws(uniforms(a.seed, a.offset, row), k, p, joint)


class RandomSampleInfinilm(Record):
    dtypes = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        options = {"random_val": 0.4, "topp": 0.9, "topk": 20, "temperature": 0.8}
        return {"logits": make.values(WIDTH), "out": make.out(1, dtype=torch.int32)} | options

    def random(self, draw: Draw) -> Arguments:
        options = {n: draw.integer(1, 100) / 100 for n in ("random_val", "topp", "temperature")}
        out = poisoned((), draw.index_dtype())
        return {"logits": random_logits(draw, 1)[0], "topk": draw.size(), "out": out} | options

    def verify(self, a: Values, r: Values) -> None:
        distribution = Distribution(a.logits, a.temperature)
        count, running = distribution.top_k(a.topk), distribution.running
        goal = a.random_val * min(running[count - 1], a.topp * running[-1])
        tokens = distribution.tokens_between(goal, goal, count)
        require(r.out.item() in tokens, f"drew {r.out.item()}, expected one of {tokens}")


class SamplingProbs(Record):
    dtypes = (*FLOATS, "float64")

    def sample(self, make: Make) -> Arguments:
        return {
            "logits": make.values(TOKENS, WIDTH, scale=3),
            "k": make.ints(20),
            "p": torch.tensor([0.9]),
            "min_p": torch.tensor([0.02]),
            "temperature": torch.tensor([0.8]),
            "out": make.out(TOKENS, WIDTH, dtype=torch.float32),
        }

    def random(self, draw: Draw) -> Arguments:
        batch = draw.size(5)
        logits, (k, p) = random_logits(draw, batch), _filters(draw, batch)
        call = {"logits": logits, "k": draw.maybe(k), "p": draw.maybe(p)}
        out = poisoned(logits.shape, torch.float32)
        return call | _min_p_and_temperature(draw, batch) | {"out": out}

    def verify(self, a: Values, r: Values) -> None:
        for row, probabilities in enumerate(r.out):
            assert_is_filtered(probabilities, _rows(a, row), of_row(a.k, row), of_row(a.p, row))
