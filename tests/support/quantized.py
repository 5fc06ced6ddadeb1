"""What the tables of the operators with a quantized output share."""

import torch

from infini import ops
from infini.ops._records.compare import assert_same_bits
from infini.ops._records.elementwise.quantized import scale_shape

FP8 = torch.float8_e4m3fn

# Each granularity, static and dynamic, in both dtypes.
FUSED_MODES = [
    ("token", FP8),
    ("token", torch.int8),
    ("group", FP8),
    ("group", torch.int8),
    ("static tensor", FP8),
    ("static token", torch.int8),
    ("static group", FP8),
]


def uneven(shape, dtype):
    """Normal numbers whose size changes every few elements, so that every scale differs."""
    sizes = torch.rand(*shape[:-1], -(-shape[-1] // 32)).mul(4).exp2().repeat_interleave(32, -1)
    return (torch.randn(shape) * sizes[..., : shape[-1]]).to(dtype)


def outputs(target, shape, mode, dtype, layout="contiguous"):
    """The keywords `out`, and `scale` or `scale_out`. Those of groups are column-major."""
    scales = scale_shape(shape, mode.removeprefix("static "))
    scale_layout = "transposed" if layout == "contiguous" and len(shape) == 2 else layout
    out = {"out": target.output(shape, dtype, layout)}
    if mode.startswith("static"):
        return out | {"scale": target.input(torch.rand(scales) / 20 + 0.01, scale_layout)}
    return out | {"scale_out": target.output(scales, torch.float32, scale_layout)}


def assert_is_scaled_quant_of(target, between, fused, **options):
    """The tensors in `fused` hold the bits that `scaled_quant` gives for `between`."""
    written = [name for name in fused if name != "scale"]
    unfused = {name: target.output(fused[name].shape, fused[name].dtype) for name in written}
    target.run(ops.scaled_quant, between, **fused | unfused, **options)
    for name in written:
        assert_same_bits(fused[name], unfused[name])
