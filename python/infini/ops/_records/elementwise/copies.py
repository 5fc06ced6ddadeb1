import torch

from infini.ops._records import (
    ALL_DTYPES,
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    assert_same_bits,
    extremes,
    poisoned,
    size_bytes,
)
from infini.ops._records.compare import assert_same_numbers


class RearrangeInfinilm(Record):
    dtypes = ALL_DTYPES

    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows().T, "out": make.out(WIDTH, TOKENS)}

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.dtype(ALL_DTYPES), draw.shape(most_rank=5)
        x = draw.values(draw.broadcasting_to(shape), dtype, extremes(dtype))
        return {"input": x, "out": poisoned(shape, dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_same_bits(r.out, a.input.expand(a.out.shape))


def _as_copy(arguments: Arguments) -> Arguments:
    return {"src": arguments["input"], "non_blocking": False, "out": arguments["out"]}


class Copy(RearrangeInfinilm):
    def sample(self, make: Make) -> Arguments:
        return _as_copy(super().sample(make))

    def random(self, draw: Draw) -> Arguments:
        return _as_copy(super().random(draw))

    def verify(self, a: Values, r: Values) -> None:
        assert_same_bits(r.out, a.src.expand(a.out.shape))

    def functional_keywords(self, a: Values) -> Arguments:
        return {"input": a.out}


class Cast(Record):
    dtypes = ALL_DTYPES

    def sample(self, make: Make) -> Arguments:
        dtype = torch.float16 if make.dtype == torch.float32 else torch.float32
        return {"input": make.padded_rows(), "out": make.out(TOKENS, WIDTH, dtype=dtype)}

    def random(self, draw: Draw) -> Arguments:
        source, dtype, shape = draw.dtype(ALL_DTYPES), draw.dtype(ALL_DTYPES), draw.shape()
        if source.is_floating_point and dtype.is_floating_point:
            x = draw.values(shape, source, extremes(source))
        else:  # Every integer type holds these.
            x = (100 * torch.rand(shape)).to(source)
        return {"input": x, "out": poisoned(shape, dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_same_numbers(r.out, a.input.to(a.out.dtype))

    def functional_keywords(self, a: Values) -> Arguments:
        return {"dtype": a.out.dtype}


class _Filling(Record):
    dtypes = ALL_DTYPES

    def sample(self, make: Make) -> Arguments:
        return {"input": make.rows(), "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.dtype(ALL_DTYPES), draw.shape()
        return {"input": poisoned(shape, dtype), "out": poisoned(shape, dtype)}

    def cost(self, a: Values) -> Cost:
        return Cost(size_bytes(a.out))


class Fill(_Filling):
    def sample(self, make: Make) -> Arguments:
        return super().sample(make) | {"value": 2.5 if make.dtype.is_floating_point else 1}

    def random(self, draw: Draw) -> Arguments:
        value = draw.one_of(1, True, 1.0, torch.tensor([1.0]), torch.tensor(96))
        return super().random(draw) | {"value": value}

    def verify(self, a: Values, r: Values) -> None:
        value = torch.as_tensor(a.value).reshape(()).to(a.out.dtype)
        assert_same_bits(r.out, value.expand(a.out.shape))


class ZerosInfinilm(_Filling):
    def verify(self, a: Values, r: Values) -> None:
        assert_same_bits(r.out, torch.zeros(a.out.shape, dtype=a.out.dtype))


class Cat(Record):
    dtypes = ALL_DTYPES

    def sample(self, make: Make) -> Arguments:
        tensors = [make.rows(), make.padded_rows()]
        return {"tensors": tensors, "dim": 1, "out": make.out(TOKENS, 2 * WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        dtype, shape = draw.dtype(ALL_DTYPES), list(draw.shape(1, elements=256))
        dim, tensors = draw.dim(len(shape)), []
        for _ in range(draw.one_of(2, 1, 3, 7)):
            shape[dim] = draw.size(33)
            tensors.append(draw.values(shape, dtype))
        shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
        return {"tensors": tensors, "dim": dim, "out": poisoned(shape, dtype)}

    def verify(self, a: Values, r: Values) -> None:
        assert_same_bits(r.out, torch.cat(a.tensors, a.dim))


class Embedding(Record):
    def sample(self, make: Make) -> Arguments:
        inputs = {"weight": make.values(48, WIDTH), "indices": make.ints(3, 17, 1, 40, 47)}
        return inputs | {"out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        dtype = draw.float_dtype()
        weight = draw.values((draw.size(33, 1), draw.size()), dtype, extremes(dtype))
        indices = draw.indices(draw.shape(elements=33), len(weight))
        out = poisoned((*indices.shape, weight.shape[1]), dtype)
        return {"weight": weight, draw.one_of("indices", "input"): indices, "out": out}

    def verify(self, a: Values, r: Values) -> None:
        indices = a.input if a.indices is None else a.indices
        assert_same_bits(r.out, a.weight[indices.long()])

    def cost(self, a: Values) -> Cost:
        return Cost(2 * size_bytes(a.out))

    def functional_keywords(self, a: Values) -> Arguments:
        return {"input": a.indices}
