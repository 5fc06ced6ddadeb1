"""A tiny Llama in each quantized format that vLLM reads."""

from typing import NamedTuple

import torch

from tests.plugin.engine import VOCABULARY
from tests.runner import quantized_checkpoints as q

SHAPE = {"vocab_size": VOCABULARY, "intermediate_size": 512, "head_dim": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
FLOAT8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
FLOAT4 = {"type": "float", "num_bits": 4}
BY_TENSOR = {"strategy": "tensor"}
BY_TOKEN = {"strategy": "token", "dynamic": True}
BY_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
BY_GROUP = {"strategy": "group", "group_size": 128, "dynamic": True}
NVFP4 = FLOAT4 | {"strategy": "tensor_group", "group_size": 16}


def compressed(format, weights, activations=None, *, head=False):
    targets = ["Linear", "re:.*lm_head"] if head else ["Linear"]
    group = {"targets": targets, "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": group}}
    return config | {"ignore": [] if head else ["lm_head"]}


def edited(encode, *dropped, **added):
    def encode_edited(n, k):
        stored, value = encode(n, k)
        return {key: stored[key] for key in stored if key not in dropped} | added, value

    return encode_edited


def integers(layout, bits=4, group=128, *, symmetric=True, act_order=None):
    encode = q.integers(
        layout, bits, group, symmetric=symmetric, act_order=act_order, dtype=torch.bfloat16
    )
    return encode if act_order else edited(encode, "weight_g_idx")


def static(encode, scale):
    """Each module needs a tensor of its own."""
    return lambda n, k: edited(encode, input_scale=torch.tensor([scale]))(n, k)


def int8(*, by_row):
    def encode(n, k):
        codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        scales = (1 + torch.rand((n, 1) if by_row else (1,))) / 2000
        return {"weight": codes, "weight_scale": scales}, codes * scales

    return encode


def mxfp4(n, k):
    codes, exponents = torch.randint(16, (n, k)), torch.randint(120, 123, (n, k // 32))
    stored = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte()}
    value = q.FP4[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    return stored | {"weight_scale": exponents.byte()}, value


def nvfp4(codes_name, **global_scales):
    """Quantizers give merged projections one global scale, and vLLM counts on that."""

    def encode(n, k):
        stored, value = q.modelopt_nvfp4(n, k)
        tensors = {codes_name: stored["weight"], "weight_scale": stored["weight_scale"]}
        tensors |= {name: torch.tensor([scale]) for name, scale in global_scales.items()}
        return tensors, value / stored["weight_scale_2"] / 64

    return encode


FP8_TENSOR = edited(q.fp8("weight_scale"), "input_scale")
FP8_ROWS, FP8_BLOCKS = q.fp8("weight_scale", (1, 4096)), q.fp8("weight_scale", (128, 128))
MODELOPT_NVFP4 = nvfp4("weight", weight_scale_2=1 / 64, input_scale=1.0)


class Checkpoint(NamedTuple):
    config: dict | None
    encode: object
    codes: str  # Of its weights, as the report names them.
    rounds_activations: bool = False
    options: tuple = ()  # For vLLM, as pairs.

    def write(self, folder):
        """Returns the model with the dequantized weights."""
        config = self.config or {}
        has_head = config.get("lm_head") or config.get("ignore") == []
        encoder_of = (lambda name: self.encode) if has_head else q.all_but(self.encode)
        return q.write(folder, self.config, encoder_of, **SHAPE)


def _w8a8(weights, activations, encode):
    codes = "int8" if weights["type"] == "int" else "fp8"
    config = compressed(f"{weights['type']}-quantized", weights, weights | activations)
    return Checkpoint(config, encode, codes, True)


CHECKPOINTS = {
    "gptq": Checkpoint(GPTQ, integers("gptq"), "int4", options=(("dtype", "float16"),)),
    "gptq-act-order-head": Checkpoint(
        GPTQ | {"desc_act": True, "lm_head": True}, integers("gptq", act_order="shared"), "int4"
    ),
    "gptq-8-bit-rows": Checkpoint(
        GPTQ | {"bits": 8, "group_size": -1}, integers("gptq", 8, -1), "int8"
    ),
    "awq": Checkpoint(AWQ, integers("awq", 4, 64, symmetric=False), "int4"),
    "w4a16": Checkpoint(compressed("pack-quantized", INT4), integers("plain"), "int4"),
    "w4a16-zeros-act-order-head": Checkpoint(
        compressed("pack-quantized", INT4 | {"symmetric": False, "actorder": "group"}, head=True),
        integers("plain", symmetric=False, act_order="shared"),
        "int4",
    ),
    "w8a16": Checkpoint(compressed("pack-quantized", INT8), integers("plain", 8, -1), "int8"),
    "int8-dynamic": _w8a8(INT8, BY_TOKEN, int8(by_row=True)),
    "int8-static": _w8a8(INT8 | BY_TENSOR, {}, static(int8(by_row=False), 0.04)),
    "fp8-rows": _w8a8(FLOAT8, BY_TOKEN, FP8_ROWS),
    "fp8-static": _w8a8(FLOAT8 | BY_TENSOR, {}, static(FP8_TENSOR, 0.1)),
    "fp8-blocks": Checkpoint(
        compressed("float-quantized", FLOAT8 | BY_BLOCK, FLOAT8 | BY_GROUP), FP8_BLOCKS, "fp8", True
    ),
    "fp8-a16": Checkpoint(compressed("float-quantized", FLOAT8 | BY_TENSOR), FP8_TENSOR, "fp8"),
    "native-fp8": Checkpoint(FP8, FP8_TENSOR, "fp8", True),
    "native-fp8-static": Checkpoint(
        FP8 | {"activation_scheme": "static"}, static(FP8_TENSOR, 0.1), "fp8", True
    ),
    "native-fp8-blocks": Checkpoint(
        FP8 | {"weight_block_size": [128, 128]}, q.fp8("weight_scale_inv", (128, 128)), "fp8", True
    ),
    "online-fp8": Checkpoint(None, None, "fp8", True, (("quantization", "fp8"),)),
    "mxfp4": Checkpoint(
        compressed("mxfp4-pack-quantized", FLOAT4 | {"strategy": "group", "group_size": 32}),
        mxfp4,
        "mxfp4",
    ),
    "nvfp4-a16": Checkpoint(
        compressed("nvfp4-pack-quantized", NVFP4),
        nvfp4("weight_packed", weight_global_scale=64.0),
        "nvfp4",
    ),
    "modelopt-nvfp4": Checkpoint(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        MODELOPT_NVFP4,
        "nvfp4",
    ),
    "modelopt-nvfp4-a16": Checkpoint(
        {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "ignore": ["lm_head"]},
        MODELOPT_NVFP4,
        "nvfp4",
    ),
}


def write_mixed(folder, names):
    """A decoder layer in each of these formats of compressed-tensors. The head has the first."""
    checkpoints = [CHECKPOINTS[name] for name in names]
    groups = {}
    for i, (config, *_) in enumerate(checkpoints):
        targets = [rf"re:.*layers\.{i}\..*_proj", *(["re:.*lm_head"] if i == 0 else [])]
        group = config["config_groups"]["a"]
        groups[str(i)] = group | {"targets": targets, "format": config["format"]}
    config = checkpoints[0].config | {"format": "mixed-precision", "config_groups": groups}

    def encoder_of(name):
        return checkpoints[0 if name == "lm_head" else int(name.split(".")[2])].encode

    # With 4 heads of keys, each of two ranks has a whole block of fp8.
    shape = SHAPE | {"num_hidden_layers": len(names), "num_key_value_heads": 4}
    return q.write(folder, config, encoder_of, **shape)
