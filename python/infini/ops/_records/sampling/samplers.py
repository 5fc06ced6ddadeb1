import abc
from typing import Any, ClassVar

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
from infini.ops._records.sampling.reference import Distribution, uniforms
from infini.ops._records.softmax.softmax import MASKS


def _logits(draw: Draw, batch: int) -> torch.Tensor:
    shape = batch, draw.one_of(draw.size(least=1), draw.size(least=1), 8200)
    logits = draw.values(shape, draw.float_dtype(torch.float64), MASKS) * draw.one_of(1, 5, 0.01)
    logits[:, draw.integer(0, shape[1] - 1)] = 0.5  # Every row has a softmax.
    return logits


def _stream(draw: Draw) -> Arguments:
    return {"seed": draw.integer(0, 2**63 - 1), "offset": draw.integer(0, 2**40)}


def _of_row(setting: Any, row: int) -> Any:
    """A setting is `None`, a number, or a tensor with one value in all or one for each row."""
    if not isinstance(setting, torch.Tensor):
        return setting
    return setting[row if len(setting) > 1 else 0].item()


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
        return {
            "logits": _logits(draw, batch),
            self.filters[0]: draw.indices([draw.one_of(1, batch)], draw.one_of(5, 60, 2000), -1),
            self.filters[1]: 1.1 * torch.rand(draw.one_of(1, batch)),
            "out": poisoned([batch], torch.int32),
        }

    def verify(self, a: Values, r: Values) -> None:
        for row, token in enumerate(r.out.tolist()):
            k, p = (_of_row(getattr(a, name), row) for name in self.filters)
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
        stream = _stream(draw)
        if draw.flag():
            stream = {name: torch.tensor([value]) for name, value in stream.items()}
        return super().random(draw) | stream

    def possible_tokens(self, a: Values, row: int, k: int, p: float) -> list[int]:
        numbers = uniforms(_of_row(a.seed, row), _of_row(a.offset, row), row)
        return Distribution(a.logits[row]).draws(numbers, k, p)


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
        return {"logits": _logits(draw, 1)[0], "topk": draw.size(), "out": out} | options

    def verify(self, a: Values, r: Values) -> None:
        distribution = Distribution(a.logits, a.temperature)
        count, running = distribution.top_k(a.topk), distribution.running
        goal = a.random_val * min(running[count - 1], a.topp * running[-1])
        tokens = distribution.tokens_between(goal, goal, count)
        require(r.out.item() in tokens, f"drew {r.out.item()}, expected one of {tokens}")
