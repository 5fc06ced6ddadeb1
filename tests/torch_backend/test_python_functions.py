"""The overloads that take the parameters of torch's Python functions."""
# ruff: noqa: C408  (Arguments read best as keywords.)

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from infini import ops

torch.manual_seed(0)
X, Y, W = torch.rand(3, 4, 5).unbind()
CLASSES = torch.tensor([1, 0, 4, 2])
LABELS = torch.tensor([[3, 0, -1, 0, 0]] * 4)
POOLED = {
    rank: getattr(functional, f"max_pool{rank}d")(
        torch.rand(1, 2, *[7] * rank), 2, return_indices=True
    )
    for rank in (2, 3)
}


def convolution_cases():
    for rank in (1, 2, 3):
        tensors = dict(input=torch.rand(2, 4, *[7] * rank), weight=torch.rand(6, 2, *[3] * rank))
        tensors |= dict(bias=torch.rand(6))
        options = dict(dilation=[1] * rank, groups=2)
        yield f"conv{rank}d", tensors | dict(stride=[2] * rank, padding=[1] * rank) | options
        yield f"conv{rank}d", tensors | dict(stride=1, padding="same") | options
        yield f"conv{rank}d", dict(input=tensors["input"], weight=torch.rand(6, 4, *[3] * rank))
        yield "conv_infinilm", tensors | dict(padding=[1] * rank, stride=[2] * rank) | options


def pair(**more):
    return dict(input=X, target=Y) | more


def legacy(size_average=None, reduce=None, reduction="mean"):
    return dict(size_average=size_average, reduce=reduce, reduction=reduction)


# Each in the order of our signature.
CASES = [
    *convolution_cases(),
    (
        "convolution",
        dict(input=torch.rand(2, 4, 5), weight=torch.rand(4, 3, 2), bias=None, stride=[2])
        | dict(padding=[1], dilation=[1], transposed=True, output_padding=[1], groups=1),
    ),
    ("argsort", dict(input=X)),
    ("argsort", dict(input=X, dim=0)),
    ("argsort", dict(input=X.round(), dim=0, descending=True, stable=True)),
    ("tensordot", dict(a=X, b=Y)),
    ("tensordot", dict(a=X, b=Y.T, dims=1)),
    ("tensordot", dict(a=X, b=Y, dims=0)),
    ("tensordot", dict(a=X, b=Y, dims=([0], [0]))),
    *(
        (
            f"max_unpool{rank}d",
            dict(zip(("input", "indices"), POOLED[rank], strict=True))
            | dict(kernel_size=[2] * rank, stride=None, padding=0, output_size=[1, 2, *[7] * rank]),
        )
        for rank in (2, 3)
    ),
    ("binary_cross_entropy", pair(weight=W[0], **legacy(reduction="sum"))),
    ("binary_cross_entropy", pair(weight=None, **legacy(reduce=False))),
    ("huber_loss", pair(weight=None, reduction="sum", delta=0.25)),
    ("huber_loss", pair(weight=W, reduction="mean", delta=0.25)),
    ("mse_loss", pair(weight=W, **legacy())),
    ("mse_loss", pair(weight=W, **legacy(reduction="none"))),
    ("mse_loss", pair(weight=None, **legacy(size_average=False))),
    ("multi_margin_loss", pair(target=CLASSES, weight=W[0], p=2, margin=0.5, **legacy())),
    ("multilabel_margin_loss", pair(target=LABELS, **legacy(reduction="none"))),
    (
        "nll_loss",
        pair(target=CLASSES, weight=W[0], size_average=None, ignore_index=4, reduce=None)
        | dict(reduction="sum"),
    ),
    ("smooth_l1_loss", pair(**legacy(), beta=0.25)),
    ("smooth_l1_loss", pair(**legacy(), beta=0.0)),
    ("soft_margin_loss", pair(**legacy(reduction="sum"))),
]


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # Our own convolutions never use it.
def test_matches_torch(device, name, arguments):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), arguments)
    torch_name = f"conv{arguments['input'].ndim - 2}d" if name == "conv_infinilm" else name
    expected = getattr(functional, torch_name, None) or getattr(torch, torch_name)
    expected = expected(**arguments)
    positional, by_keyword = torch.full_like(expected, 99), torch.full_like(expected, 99)
    getattr(ops, name)(*arguments.values(), positional)
    getattr(ops, name)(**arguments, out=by_keyword, implementation_index=8)
    torch.testing.assert_close(positional, expected)
    torch.testing.assert_close(by_keyword, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.complex64], ids=str)
@pytest.mark.parametrize("options", [dict(stride=2, padding=1), dict(padding="same", groups=2)])
def test_convolutions_in_dtypes_that_only_torch_has(dtype, options):
    x, weight = (
        torch.randint(-9, 9, shape).to(dtype)
        for shape in ((4, 6, 7), (2, 4 // options.get("groups", 1), 3, 3))
    )
    expected = functional.conv2d(x, weight, **options)
    out = torch.full_like(expected, 99)
    ops.conv2d(x, weight, **options, out=out)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mse_loss", (X, Y, None, None, None, "max"), "reduction must be .*, got 'max'"),
        ("mse_loss", (X, Y, W[0], None, None, "sum"), r"weight must have shape \[4, 5\]"),
        ("mse_loss", (X, Y, None, None, None, "none"), r"out must have shape \[4, 5\]"),
        ("tensordot", (X, Y, 3), r"dims must be in \[0, 2\], got 3"),
        ("conv_infinilm", (X, Y), "weight must have 3, 4 or 5 dimensions, got 2"),
        ("max_unpool2d", (*POOLED[2], [2, 2], None, 0, [9, 7]), r"output_size\[0\] .* got 9"),
    ],
)
def test_errors(name, arguments, message):
    out = torch.full((), 99.0)
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        getattr(ops, name)(*arguments, out)
    assert out == 99
