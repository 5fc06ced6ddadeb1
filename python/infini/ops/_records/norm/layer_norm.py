import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Draw,
    Make,
    Record,
    Values,
    assert_close,
    poisoned,
)
from infini.ops._records.norm.rms_norm import random_rows, rms_norm


def assert_layer_norm(
    out: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> None:
    x = input.cpu().double()
    expected = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    # In fp32, an element cancels with the mean, to within the spread, and then with the bias.
    terms = 1.0 if weight is None or not weight.numel() else float(weight.abs().max())
    if bias is not None and bias.numel():
        expected += bias.cpu().double()
        terms += float(bias.abs().max())
    scale = terms * torch.finfo(torch.float32).eps / torch.finfo(out.dtype).eps
    assert_close(out, expected, scale=scale, terms=x.shape[-1])


class LayerNorm(Record):
    def sample(self, make: Make) -> Arguments:
        parameters = {"weight": make.values(WIDTH), "bias": make.values(WIDTH)}
        return parameters | {"input": make.padded_rows(), "out": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        inputs = random_rows(draw, "input")
        x, weight = inputs["input"], inputs["weight"]
        bias = draw.values(weight.shape, draw.one_of(weight.dtype, draw.float_dtype(torch.float64)))
        return {
            "input": x + draw.one_of(0, 100),
            "weight": draw.maybe(weight),
            "bias": draw.maybe(bias),
            "eps": draw.one_of(1e-5, 0.5),
            "out": poisoned(x.shape, x.dtype),
        }

    def verify(self, a: Values, r: Values) -> None:
        assert_layer_norm(r.out, a.input, a.weight, a.bias, a.eps)

    def functional_keywords(self, a: Values) -> Arguments:
        return {"normalized_shape": [a.input.shape[-1]]}
