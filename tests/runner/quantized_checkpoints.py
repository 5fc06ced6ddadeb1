"""Tiny checkpoints in each published layout. Each writer returns a `transformers` model that has
the dequantized weights."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runner.support import edit
from tests.support.tiny_models import save, tiny_model

# Two ranks cut `o_proj` at 192, inside a group of 128. The MLP's last group and block are short.
SHAPE = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 96, "vocab_size": 264}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# With these, every group is whole, as compressed-tensors requires, and ranks cut between blocks.
WHOLE_GROUPS = {"intermediate_size": 384, "head_dim": 64}
EXPERTS_SHAPE = {"intermediate_size": 160, "moe_intermediate_size": 160, "head_dim": 64}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_COLUMN_OF_FIELD = [0, 2, 4, 6, 1, 3, 5, 7]


def write(folder, config, encoder_of, **shape):
    model = tiny_model("llama-biased", **SHAPE | shape)
    return rewrite(save(model, folder), model, config, encoder_of)


def rewrite(folder, model, config, encoder_of):
    """`encoder_of(name)` is `None`, or turns `n, k` into a module's tensors and their value."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (encode := encoder_of(name)):
            stored, value = encode(*module.weight.shape)
            module.weight.data = value.float()
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=config)
    return model


def write_experts(folder, family, config, encoder_of, *, stacked=False):
    """Under the names that `family` is published with. A `stacked` module's tensors hold those of
    every expert."""
    model = tiny_model(family, **SHAPE | EXPERTS_SHAPE)
    tensors = load_file(save(model, folder) / "model.safetensors")
    floats = {name: tensor.clone() for name, tensor in tensors.items()}
    torch.manual_seed(0)
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        is_matrix = weight.ndim == 2 and not module.endswith(
            ("embed_tokens", "gate", "router.layer")
        )
        if not (is_matrix or (stacked and weight.ndim == 3)) or not (encode := encoder_of(module)):
            continue
        parts, values = zip(
            *(encode(*weight.shape[-2:]) for _ in range(1 if is_matrix else len(weight))),
            strict=True,
        )
        weight.copy_(torch.stack(values).reshape(weight.shape))
        del tensors[name]
        for key in parts[0]:
            stack = torch.stack([part[key] for part in parts])
            tensors[f"{module}.{key}"] = stack[0] if is_matrix else stack
    save_file(floats, folder / "model.safetensors")
    reference = copy.deepcopy(type(model).from_pretrained(folder))  # Which maps the file.
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=config)
    return reference


def all_but(encode, *skipped):
    return lambda name: None if any(each in name for each in ("lm_head", *skipped)) else encode


def words(fields, bits, order=None):
    """Packs the last dimension, from the lowest bits up."""
    fields = fields.reshape(*fields.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    packed = (fields << torch.arange(0, 32, bits)).sum(-1)
    return torch.from_numpy(packed.numpy().astype(np.uint32).view(np.int32))


def integers(layout, bits=4, group=128, *, symmetric=False, act_order=None, dtype=torch.float16):
    """Random codes. With `act_order` "shared", modules of one width have the same order."""

    def encode(n, k):
        g_idx = torch.arange(k) // (k if group == -1 else group)
        if act_order:
            generator = torch.Generator().manual_seed(k) if act_order == "shared" else None
            g_idx = g_idx[torch.randperm(k, generator=generator)]
        shape = int(g_idx.max()) + 1, n
        codes, zeros = torch.randint(2**bits, (k, n)), torch.randint(2**bits, shape)
        zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else zeros
        scales = ((1 + torch.rand(shape)) / 2 ** (bits + 3)).to(dtype)
        value = ((codes - zeros[g_idx]) * scales[g_idx].float()).T
        if layout == "awq":
            qweight, qzeros = (words(each, 4, AWQ_COLUMN_OF_FIELD) for each in (codes, zeros))
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, value
        if layout == "plain":
            stored = {"weight_packed": words(codes.T, bits), "weight_scale": scales.T}
            stored |= {} if symmetric else {"weight_zero_point": words(zeros, bits).T}
            return stored | {
                "weight_g_idx": g_idx.int(),
                "weight_shape": torch.tensor([n, k]),
            }, value
        qzeros = words((zeros - int(layout == "gptq")) % 2**bits, bits)
        stored = {"qweight": words(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
        return stored | {"g_idx": g_idx.int()}, value

    return encode


def fp8(scale_name, block=None, dtype=torch.float32):
    def encode(n, k):
        codes = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
        if block is None:
            scale = (1 + torch.rand(())) / 1000
            stored = {"weight": codes, scale_name: scale, "input_scale": torch.tensor(3.0)}
            return stored, codes.float() * scale
        scales = (2 ** (3 * torch.rand(-(-n // block[0]), -(-k // block[1])) - 11)).to(dtype)
        spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return {"weight": codes, scale_name: scales}, codes.float() * spread[:n, :k]

    return encode


def modelopt_nvfp4(n, k):
    codes, scales = torch.randint(16, (n, k)), (1 + torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
    multiplier = (1 + torch.rand(())) / 100
    stored = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales}
    stored |= {"weight_scale_2": multiplier, "input_scale": torch.tensor(3.0)}
    return stored, FP4[codes] * scales.float().repeat_interleave(16, 1) * multiplier


def write_compressed(folder, groups, *, ignore=("lm_head",), dtype=torch.bfloat16, **options):
    """compressed-tensors matches the targets, rounds, compresses, writes the config and decodes."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = tiny_model("llama-biased", **SHAPE | WHOLE_GROUPS).to(dtype)
    save(model, folder)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    quantization.apply_quantization_config(model, config, show_progress=False)
    torch.manual_seed(0)
    modules = [each for each in model.modules() if hasattr(each, "weight_scale")]
    for module in modules:
        _calibrate(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)

    # It decodes in the dtype of the scales, which must not round the result.
    for module in modules:
        if module.weight_scale.dtype == dtype:
            module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    reference = tiny_model("llama-biased", **SHAPE | WHOLE_GROUPS)
    decoded = model.state_dict()
    reference.load_state_dict({name: decoded[name] for name in reference.state_dict()})
    return reference


def _calibrate(module, weights):
    """Random scales of about the right size, and random zero points."""
    scale = module.weight_scale.data
    largest = {"int": 2 ** (weights.num_bits - 1), "float": 448 if weights.num_bits == 8 else 6}
    scale.copy_((0.2 + 0.2 * torch.rand(scale.shape)) / largest[weights.type])
    # FP4 is decoded in bf16, which is exact for e4m3 scales and a divisor that is a power of two.
    if hasattr(module, "weight_global_scale"):
        divisor = module.weight_global_scale.data.fill_(2 ** int(torch.randint(4, 10, ())))
        scale.copy_((scale * divisor).to(torch.float8_e4m3fn))
    elif weights.type == "float" and weights.num_bits == 4:
        scale.copy_(2 ** scale.float().log2().round())
    if not weights.symmetric:
        module.weight_zero_point.data.random_(-4, 4)
