"""The convolutions that speech and vision encoders begin with, and a few from inside CNNs."""

from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.bench import OURS, Bench, cost_of, dtype_name
from benchmarks.suites.product.dense import assert_near
from infini import ops


class Layer(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    padding: int = 0
    groups: int = 1
    transposed: bool = False
    channels_last: bool = False


def layers(batch: int) -> dict[str, Layer]:
    image, inner = (3, 224, 224), (batch, 128, 28, 28)
    patches = Layer((1, *image), (1024, 3, 14, 14), stride=14)
    resnet = Layer(inner, (128, 128, 3, 3), padding=1)
    depthwise = Layer((batch, 192, 28, 28), (192, 1, 7, 7), padding=3, groups=192)
    return {
        "patches": patches,
        f"patches x{batch}": patches._replace(input=(batch, *image)),
        "qwen-vl patches": Layer((64 * batch, 3, 2, 14, 14), (1280, 3, 2, 14, 14), stride=14),
        "whisper-tiny 1": Layer((1, 80, 3000), (384, 80, 3), padding=1),
        "whisper-tiny 2": Layer((1, 384, 3000), (384, 384, 3), stride=2, padding=1),
        "whisper-large 1": Layer((1, 128, 3000), (1280, 128, 3), padding=1),
        "whisper-large 2": Layer((1, 1280, 3000), (1280, 1280, 3), stride=2, padding=1),
        "1x1": Layer(inner, (512, 128, 1, 1)),
        "3x3": resnet,
        "3x3 channels-last": resnet._replace(channels_last=True),
        "transposed 4x4": Layer(inner, (128, 64, 4, 4), stride=2, padding=1, transposed=True),
        "depthwise 7x7": depthwise,
        "depthwise channels-last": depthwise._replace(channels_last=True),
        "depthwise 4": Layer((1, 4096, 2048), (4096, 1, 4), padding=3, groups=4096),
    }


def compare(bench: Bench, name: str, layer: Layer, dtype: torch.dtype) -> None:
    options = [layer.stride], [layer.padding], [1], layer.transposed, [0], layer.groups

    def eager(x: Tensor, weight: Tensor, bias: Tensor, *_: Tensor) -> Tensor:
        return torch.convolution(x, weight, bias, *options)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
        ops.convolution(x, weight, bias, *options, out)

    def make_factors() -> tuple[Tensor, ...]:
        factors = [bench.randn(*shape, dtype=dtype) for shape in (layer.input, layer.weight)]
        if layer.channels_last:
            factors = [x.contiguous(memory_format=torch.channels_last) for x in factors]
        return *factors, bench.randn(layer.weight[layer.transposed], dtype=dtype)

    def check(*inputs: Tensor) -> None:
        ours(*inputs)
        assert_near(inputs[-1], eager(*inputs))

    case = f"{name} {dtype_name(dtype)}"
    if not bench.wants("convolution", case):
        return
    result = eager(*make_factors())
    bench.compare(
        "convolution",
        case,
        lambda: (*make_factors(), torch.empty_like(result)),
        {OURS: ours, "eager": eager},
        check,
        cost_of("convolution", "input", "weight", "bias", "out", transposed=layer.transposed),
        most_input_sets=2 if bench.device == "cpu" else 16,
    )


def run(bench: Bench) -> None:
    is_cpu = bench.device == "cpu"
    for dtype in (torch.bfloat16, torch.float32 if is_cpu else torch.float16):
        for name, layer in layers(batch=4 if is_cpu else 32).items():
            compare(bench, name, layer, dtype)
