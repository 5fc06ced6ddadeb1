"""From the tensors that vLLM has loaded to packed weights, for linear layers and for experts.

A format must follow from the model's config alone, never from its weights: it is a constant of the
compiled graph, which vLLM caches by the config.
"""

from collections.abc import Sequence

import torch

from infini.ops._limits import FP8_BLOCK

INTEGER_BLOCK = 32  # The widths and groups of integer formats are multiples of it.


def scale_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """That of an integer format's scales. fp16 rounds those of an fp32 model least."""
    return torch.bfloat16 if model_dtype == torch.bfloat16 else torch.float16


def integer_format(
    bits: int,
    group_size: int,
    model_dtype: torch.dtype,
    *,
    zero_points: bool = False,
    act_order: bool = False,
) -> str:
    """`group_size` is -1 for whole rows, as in vLLM."""
    scales = "bf16" if scale_dtype(model_dtype) == torch.bfloat16 else "f16"
    return f"int{bits}_g{max(group_size, 0)}_{scales}" + "_zp" * zero_points + "_perm" * act_order


def why_not_integers(bits: int, group_size: int, k: int) -> str | None:
    """What keeps a rank's `k` columns of such weights from being packed."""
    if bits not in (4, 8):
        return f"weights must have 4 or 8 bits, got {bits}"
    if group_size != -1 and (group_size <= 0 or group_size % INTEGER_BLOCK):
        return f"group_size must be -1 or a multiple of {INTEGER_BLOCK}, got {group_size}"
    if k % (unit := max(group_size, INTEGER_BLOCK)):
        return f"a rank must have a multiple of {unit} inputs, got {k}"
    return None


def int8_words(weight: torch.Tensor) -> torch.Tensor:
    """Signed bytes as the unsigned codes, four to an int32, of the source `"plain"`."""
    return (weight.view(torch.uint8) ^ 0x80).view(torch.int32)


def scales_by_row(scales: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    """`[..., N, 1]`, from `[..., S]`: one scale, or one for each merged projection or row."""
    n = sum(widths)
    if scales.shape[-1] == len(widths):
        repeats = torch.tensor(widths, device=scales.device)
        scales = scales.repeat_interleave(repeats, -1, output_size=n)
    return scales.expand(*scales.shape[:-1], n).contiguous().unsqueeze(-1)


def block_scales_by_row(scales: torch.Tensor, block: Sequence[int], n: int, k: int) -> torch.Tensor:
    """`[..., N, ceil(K / 128)]` for `fp8_g128`, from a scale for each `block` of weights."""
    rows, columns = block
    if columns % FP8_BLOCK:
        raise ValueError(f"an fp8 block must be a multiple of {FP8_BLOCK} wide, got {list(block)}")
    scales = scales.float().repeat_interleave(columns // FP8_BLOCK, -1)[..., : -(-k // FP8_BLOCK)]
    return scales.repeat_interleave(rows, -2)[..., :n, :]


def groups_in_order(k: int, group_size: int, device: torch.device) -> torch.Tensor:
    """The `g_idx` of a weight without act-order."""
    return torch.arange(k, dtype=torch.int32, device=device) // group_size


def require_whole_groups(g_idx: torch.Tensor, group_size: int) -> None:
    """A GPU would only count a wrong `g_idx` as a bad index, and go on with zeros."""
    in_order = groups_in_order(g_idx.shape[-1], group_size, g_idx.device)
    if not (g_idx.sort().values == in_order).all():
        raise ValueError(
            f"g_idx must give each group {group_size} columns, "
            f"got groups {int(g_idx.min())} to {int(g_idx.max())} of other sizes"
        )


def keep_packed(layer: torch.nn.Module, name: str, packed: torch.Tensor, *freed: str) -> None:
    """Puts `packed` in place of the parameter `name`, and frees those of `freed` that exist.

    vLLM finds a weight by its name: to offload it, to reload it, and to learn its device.
    """
    for each in (name, *freed):
        if hasattr(layer, each):
            delattr(layer, each)
    layer.register_parameter(name, torch.nn.Parameter(packed, requires_grad=False))
