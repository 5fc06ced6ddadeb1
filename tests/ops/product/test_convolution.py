"""The convolutions against PyTorch's in float64."""
# ruff: noqa: C408  (Options read best as keywords.)

import math

import pytest
import torch

from infini import ops
from infini.ops import functional
from infini.ops._records import Values
from infini.ops._records.product.convolution import assert_convolution, convolved
from infini.ops._records.product.reference import truncation_error
from tests.support.cases import FLOATS, cases, smoke
from tests.support.products import random_factor

DEFAULTS = dict(stride=[1], padding=[0], dilation=[1], transposed=False, output_padding=[0])
TRANSPOSED = dict(transposed=True)


def random_call(shape, weight_shape, options, dtype, has_bias=True):
    a = Values(**DEFAULTS | dict(groups=1) | options)
    a.input, a.weight = random_factor(shape, dtype), random_factor(weight_shape, dtype)
    filters = weight_shape[1] * a.groups if a.transposed else weight_shape[0]
    a.bias = random_factor([filters], dtype) if has_bias else None
    return a


def place(put, values, layout):
    if layout != "channels_last":
        return put(values, layout)
    return put(values.movedim(1, -1)).movedim(-1, 1)


def placed(target, a, layout="contiguous"):
    """The arguments of `convolution`."""
    poison = torch.full_like(convolved(a, a.input, a.weight), math.nan, dtype=a.input.dtype)
    tensors = {name: place(target.input, getattr(a, name), layout) for name in ("input", "weight")}
    if a.bias is not None:
        tensors["bias"] = target.input(a.bias, layout.replace("channels_last", "contiguous"))
    return vars(a) | tensors | dict(out=place(target.inout, poison, layout))


def check(target, a, layout="contiguous", **keywords):
    """Gives the names of the kernels that ran."""
    arguments = placed(target, a, layout)
    kernels = target.run(ops.convolution, **arguments, **keywords)
    on_tensor_cores = target.device != "cpu" and a.input.dtype != torch.float32
    error = truncation_error(a.weight[0].numel()) if on_tensor_cores else 0
    assert_convolution(arguments["out"], a, error)
    return [kernel.partition("/")[2] for kernel in kernels]


# The shapes of the input and the weight, and the options.
THROUGH_PRODUCTS = [
    smoke((2, 8, 21), (16, 8, 3), dict(padding=[1])),
    ((1, 5, 40), (9, 5, 3), dict(stride=[2], padding=[1])),
    ((1, 3, 14, 21), (8, 3, 7, 7), dict(stride=[7])),  # Patches, of two tiles of columns.
    ((2, 8, 5, 6), (17, 8, 3, 2), dict(stride=[2, 1], padding=[4, 1], dilation=[1, 2])),
    ((1, 4, 3, 4, 5), (10, 2, 2, 3, 2), dict(padding=[1, 0, 1], groups=2)),
    ((2, 16, 9, 1), (16, 8, 3, 1), dict(padding=[1, 0], groups=2)),
    # Those that need no unfolding in one layout or the other.
    ((3, 4, 2, 2, 2), (8, 4, 2, 2, 2), {}),
    ((1, 8, 4, 6), (8, 8, 1, 1), {}),
    ((2, 8, 8, 9), (16, 8, 1, 1), {}),
    ((2, 8, 9), (8, 8, 1), dict(stride=[2])),
    ((2, 1, 24), (8, 1, 8), dict(stride=[8])),
    ((1, 1, 12), (5, 1, 4), {}),
    # Transposed, the last two with outputs that meet no tap.
    ((2, 8, 5), (8, 8, 4), TRANSPOSED | dict(stride=[2], padding=[1])),
    ((1, 3, 4, 5), (3, 5, 3, 2), TRANSPOSED | dict(padding=[1, 0], dilation=[1, 2])),
    ((1, 4, 2, 2, 3), (4, 5, 1, 2, 3), TRANSPOSED | dict(stride=[1, 2, 2], groups=2)),
    ((1, 2, 3, 3), (2, 8, 2, 1), TRANSPOSED | dict(stride=[3, 1], output_padding=[2, 0])),
    ((1, 2, 6), (2, 5, 5), TRANSPOSED | dict(stride=[4], dilation=[6], output_padding=[5])),
]


@cases("dtype, has_bias", [(torch.float32, False), (torch.float16, False), (torch.bfloat16, True)])
@cases("layout", ["contiguous", "channels_last"])
@cases("shape, weight_shape, options", THROUGH_PRODUCTS)
def test_through_products(target, shape, weight_shape, options, layout, dtype, has_bias):
    a = random_call(shape, weight_shape, options, dtype, has_bias)
    assert "UnfoldThenProduct" in check(target, a, layout)


DEPTHWISE = [
    smoke((2, 5, 19), (5, 1, 4), dict(padding=[3])),
    ((1, 16, 6, 17), (16, 1, 3, 3), dict(padding=[1])),
    ((2, 17, 7, 8), (34, 1, 3, 2), dict(stride=[2], padding=[4, 2], dilation=[1, 3])),
    ((1, 4, 4, 3, 5), (16, 1, 2, 2, 3), dict(padding=[1, 0, 1], dilation=[2, 1, 1])),
    ((1, 4, 33, 33), (4, 1, 1, 3), dict(padding=[0, 1])),  # Four tiles on the CPU.
    ((1, 6, 3, 5), (6, 1, 4, 3), TRANSPOSED | dict(stride=[2], padding=[1], output_padding=[1])),
]


@cases("layout, dtype", [*(("contiguous", each) for each in FLOATS), ("channels_last", FLOATS[2])])
@cases("shape, weight_shape, options", DEPTHWISE)
def test_depthwise(target, shape, weight_shape, options, layout, dtype):
    a = random_call(shape, weight_shape, options | dict(groups=shape[1]), dtype)
    assert check(target, a, layout) in (["ConvolveDepthwise"], ["DirectConvolution"])


@cases(
    "shape, weight_shape, options",
    [
        ((1, 6, 5, 5), (4, 3, 3, 3), dict(groups=2, padding=[1])),
        ((2, 3, 9), (1, 3, 2), {}),
        ((1, 3, 9), (3, 1, 2), dict(groups=3)),
        ((1, 4, 9), (20, 1, 2), dict(groups=4)),
        ((1, 4, 5), (4, 1, 1), TRANSPOSED | dict(groups=4, stride=[2])),
        ((1, 4, 5), (4, 1, 3), dict(groups=4, dilation=[40_000], padding=[40_000])),
        ((1, 1024, 3), (1, 1024, 2), {}),
        ((1, 683, 3), (2, 683, 3), {}),
    ],
)
def test_few_filters_around_the_limits_of_their_kernels(target, shape, weight_shape, options):
    check(target, random_call(shape, weight_shape, options, torch.float32))


@cases("layout", ["padded", "odd", "offset", "strided", "transposed"])
@cases(
    "shape, weight_shape, options",
    [
        ((2, 8, 4, 8), (8, 8, 2, 3), dict(padding=[1])),
        ((2, 8, 16), (8, 8, 1), {}),
        ((2, 4, 5, 6), (4, 1, 3, 3), dict(groups=4, padding=[1])),
    ],
)
def test_any_strides(target, shape, weight_shape, options, layout):
    check(target, random_call(shape, weight_shape, options, torch.float16), layout)


@cases("dtype, channels", [(torch.float32, 64), (torch.bfloat16, 128)])
@cases("change", [-1, 0, 1])
def test_around_a_tile_of_the_unfolding(target, change, dtype, channels):
    shapes = (1, channels + change, 62 + change), (5, channels + change, 1)
    check(target, random_call(*shapes, dict(padding=[1]), dtype))


def test_chunks_on_the_cpu(target):
    if target.platform != "cpu":
        pytest.skip("a GPU's chunks are larger than these 6 MiB of windows")
    check(target, random_call((1, 8, 3001), (5, 8, 64), dict(padding=[5]), torch.float32))


@pytest.mark.cuda
@cases("dtype", FLOATS)
@cases("layout", ["contiguous", "channels_last"])
@cases(
    "shape, weight_shape, options",
    [
        ((1, 3, 224, 224), (256, 3, 14, 14), dict(stride=[14])),
        ((1, 80, 3000), (384, 80, 3), dict(padding=[1])),
        ((1, 384, 3000), (128, 384, 3), dict(stride=[2], padding=[1])),
        ((300, 3, 2, 14, 14), (128, 3, 2, 14, 14), dict(stride=[2, 14, 14])),
        ((3, 64, 16, 24), (72, 64, 1, 1), {}),
        ((2, 32, 20, 20), (64, 8, 3, 3), dict(padding=[1], groups=4)),
        ((2, 32, 20, 20), (32, 24, 4, 4), TRANSPOSED | dict(stride=[2], padding=[1])),
        ((1, 64, 50), (256, 64, 3), dict(padding=[1])),
        ((1, 16, 40_001), (8, 16, 65), {}),  # More than one chunk.
    ],
)
@cases("has_bias", [False, True])
def test_on_tensor_cores(target, shape, weight_shape, options, layout, dtype, has_bias):
    a = random_call(shape, weight_shape, options, dtype, has_bias)
    check(target, a, layout)


@cases("options", [dict(padding=[1]), TRANSPOSED | dict(stride=[2])])
def test_a_short_workspace_means_smaller_chunks(target, options):
    if target.platform == "cpu":
        pytest.skip("the CPU takes no workspace")
    a = random_call((1, 8, 200), (8, 8, 3), options, torch.float32)
    products = [
        len(check(target, a, workspace=target.output([size], torch.uint8)))
        for size in (2**16, 2**14)
    ]
    assert products[0] < products[1]
    short = target.output([300], torch.uint8)
    arguments = placed(target, a) | dict(workspace=short)
    target.refuses(ops.ArgumentError, "workspace must have at least", ops.convolution, **arguments)


@cases("padding", [0, 1])
def test_a_workspace_too_short_for_one_phase_is_refused_before_the_other_writes(target, padding):
    """It holds the 32 KiB of filters that have one tap, and not those that have two."""
    if target.platform == "cpu":
        pytest.skip("the CPU takes no workspace")
    options = TRANSPOSED | dict(stride=[2], padding=[padding])
    a = random_call((1, 64, 100), (64, 128, 3), options, torch.float32, has_bias=False)
    arguments = placed(target, a, "channels_last")
    arguments["workspace"] = target.output([60 << 10], torch.uint8)
    target.refuses(ops.ArgumentError, "workspace must have at least", ops.convolution, **arguments)


def test_sums_are_rounded_once(target):
    """256 + 1 + 1 is 256 if any step rounds to bf16."""
    for filters in (1, 8):
        x = torch.tensor([256.0, 1]).repeat(1, 1, 9).bfloat16()
        weight, bias = torch.ones(filters, 1, 2).bfloat16(), torch.ones(filters).bfloat16()
        out = target.output((1, filters, 17), torch.bfloat16)
        target.run(ops.conv1d, *map(target.input, (x, weight, bias)), out)
        assert (out.cpu() == 258).all()


@cases("groups", [1, 8])
def test_a_nan_reaches_only_the_windows_that_hold_it(target, groups):
    a = random_call((1, 8, 20), (8, 8 // groups, 3), dict(groups=groups, stride=[2]), FLOATS[1])
    a.input[0, 3, 7] = a.input[0, 0, 19] = math.nan
    check(target, a)


@cases(
    "name, shape, weight_shape, options",
    [
        ("conv1d", (2, 4, 9), (6, 4, 3), {}),
        ("conv1d", (4, 9), (6, 4, 4), dict(padding="same", dilation=3)),
        ("conv2d", (2, 4, 6, 7), (6, 2, 2, 3), dict(padding="same", groups=2)),
        ("conv2d", (4, 6, 7), (6, 4, 3, 3), dict(padding="valid", stride=(1, 2))),
        ("conv2d", (0, 4, 6, 7), (6, 4, 3, 3), dict(padding=1)),
        ("conv2d", (2, 0, 6, 7), (6, 0, 3, 3), {}),
        ("conv3d", (4, 3, 4, 5), (6, 4, 2, 2, 2), dict(stride=2, padding=[1])),
        ("conv_infinilm", (1, 4, 6, 7), (6, 4, 3, 3), dict(padding=1, stride=2)),
    ],
)
@pytest.mark.slots(8)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_forms_of_torchs_functions(target, name, shape, weight_shape, options):
    """On small integers, which every slot sums exactly."""
    sizes = shape, weight_shape, weight_shape[:1]
    tensors = [torch.randint(-4, 5, each).float() for each in sizes]
    torch_name = f"conv{len(weight_shape) - 2}d"
    expected = getattr(torch, torch_name)(*tensors, **options)
    out = target.output(expected.shape, torch.float32)
    target.run(getattr(ops, name), *map(target.input, tensors), **options, out=out)
    torch.testing.assert_close(out.cpu(), expected)
    if target.platform == "cpu":
        assert torch.equal(getattr(functional, torch_name)(*tensors, **options), expected)


@cases(
    "change, message",
    [
        (dict(weight=(6, 4)), "weight must have 3, 4 or 5 dimensions, got 2"),
        (dict(input=(4, 9)), "input must have rank 3"),
        (dict(input=(1, 5, 9)), r"input must have 4 channels .* got \[1, 5, 9\]"),
        (dict(input=(1, 4, 2)), r"input \[1, 4, 2\] .* no smaller than weight \[6, 4, 3\]"),
        (dict(input=(1, 4, 0), padding=[2], out=(1, 6, 2)), "input must have no empty spatial"),
        (dict(weight=(6, 4, 0)), r"weight \[6, 4, 0\] .* must span"),
        (dict(bias=(4,)), r"bias must have shape \[6\]"),
        (dict(out=(1, 6, 8)), r"out must have shape \[1, 6, 7\]"),
        (dict(groups=4), r"groups must divide .* \[6, 4, 3\], got 4"),
        (dict(groups=0), "groups must divide .* got 0"),
        (dict(stride=[0]), r"stride must be in \[1, 2\^31\), got \[0\]"),
        (dict(dilation=[2**31]), "dilation must be in"),
        (dict(padding=[-1]), r"padding must be in \[0, 2\^31\), got \[-1\]"),
        (dict(padding=[0, 0]), r"padding must have one number.* got \[0, 0\]"),
        (TRANSPOSED | dict(input=(1, 6, 9), bias=(4,), output_padding=[1]), "output_padding must"),
        (TRANSPOSED | dict(input=(1, 6, 9), bias=(4,), padding=[6]), "padding .* the 11 outputs"),
    ],
)
def test_errors(target, change, message):
    shapes = dict(input=(1, 4, 9), weight=(6, 4, 3), bias=(6,), out=(1, 6, 7))
    arguments = DEFAULTS | dict(groups=1) | shapes | change
    arguments |= {name: target.output(arguments[name], torch.float32) for name in shapes}
    target.refuses(ops.ArgumentError, f"convolution: {message}", ops.convolution, **arguments)


@cases(
    "options, message",
    [
        (dict(padding="full"), "padding must be 'valid' or 'same', got 'full'"),
        (dict(padding="same", stride=2), r"stride must be 1 where padding is 'same', got \[2\]"),
        (dict(stride=0), "stride must be in"),
        (dict(stride=[]), "stride must have one number"),
        (dict(dilation=9), "must be no smaller than weight"),
    ],
)
def test_the_functional_form_leaves_errors_to_the_operator(options, message):
    with pytest.raises(ops.ArgumentError, match=message):
        functional.conv1d(torch.ones(1, 4, 9), torch.ones(6, 4, 3), **options)
