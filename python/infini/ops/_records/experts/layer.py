"""A whole expert layer."""

import torch

from infini.ops._records import (
    TOKENS,
    WIDTH,
    Arguments,
    Cost,
    Draw,
    Make,
    Record,
    Values,
    poisoned,
    size_bytes,
)
from infini.ops._records.experts.layer_reference import assert_layer, mapped_ids
from infini.ops._records.product.checkpoints import FORMATS, k_multiple, random_weight
from infini.ops._records.product.packed import GATES, packed_on
from infini.ops._records.product.reference import SCALE_BLOCK

# How unpacked fp8 weights may be scaled: by rows, and by columns.
FP8_KINDS = tuple(
    f"e4m3_{rows}_{columns}" for rows in ("all", "row", "block") for columns in ("all", "block")
)


def random_experts(
    name: str, kind: str, shape: tuple[int, int, int], dtype: torch.dtype
) -> Arguments:
    """`w1` or `w2` with what describes it. `kind` is "", one of `FP8_KINDS`, or a packed format.

    A packed one is a `Weight`, which is still to be packed on the device under test.
    """
    experts, n, k = shape
    if kind == "":
        return {name: (torch.randn(shape) / max(k, 1) ** 0.5).to(dtype)}
    if kind not in FP8_KINDS:
        return {name: random_weight(kind, shape), f"{name}_format": kind}
    sizes = [
        {"all": 1, "row": size, "block": -(-size // SCALE_BLOCK)}[granularity]
        for granularity, size in zip(kind.split("_")[1:], (n, k), strict=True)
    ]
    scale = (torch.rand(experts, *sizes) + 0.25) / max(k, 1) ** 0.5
    return {name: torch.randn(shape).to(torch.float8_e4m3fn), f"{name}_scale": scale}


class FusedExperts(Record):
    dtype_note = "the weights may be fp8 or packed"
    dense = ("w1", "w2")

    def sample(self, make: Make) -> Arguments:
        return {
            "hidden_states": make.padded_rows(),
            "w1": make.values(4, 48, WIDTH, scale=1 / 16),
            "w2": make.values(4, WIDTH, 24, scale=1 / 4),
            "topk_weights": make.values(TOKENS, 2, dtype=torch.float32).softmax(1),
            "topk_ids": make.ints([0, 2], [1, 2], [3, 0], [2, 1], [2, 3]),
            "out": make.out(TOKENS, WIDTH),
        }

    def random(self, draw: Draw) -> Arguments:
        dtype, experts = draw.float_dtype(), draw.size(5, least=1)
        kinds = [draw.one_of("", draw.one_of(*FP8_KINDS), draw.one_of(*FORMATS)) for _ in range(2)]
        least = int(any(kind in FORMATS for kind in kinds))
        multiples = [k_multiple(kind) if kind in FORMATS else 1 for kind in kinds]
        width, inner = (multiple * draw.size(256 // multiple, least) for multiple in multiples)
        slots, all_experts = (draw.size(65), draw.size(4)), draw.size(9, least=1)
        expert_map = draw.maybe(draw.indices([all_experts], experts, -1))
        activation, parameters = draw.one_of(*GATES)
        call: Arguments = {
            # Packed weights are near 1, and fp16 must not overflow.
            "hidden_states": draw.values((slots[0], width), dtype) / 4,
            "topk_weights": draw.values(slots, torch.float32),
            "topk_ids": draw.indices(slots, experts if expert_map is None else all_experts, -1),
            "expert_map": expert_map,
            "activation": activation,
            "activation_params": parameters,
            "quantize_input": draw.flag(),
            "out": poisoned((slots[0], width), dtype),
            "meaning": {},
        }
        shapes = (experts, 2 * inner, width), (experts, width, inner)
        for name, kind, shape in zip(("w1", "w2"), kinds, shapes, strict=True):
            call |= random_experts(name, kind, shape, dtype)
            bias = draw.values(shape[:2], draw.one_of(dtype, torch.float32))
            call[f"{name}_bias"] = draw.maybe(bias)
            if kind in FORMATS:
                call["meaning"][name] = call[name]
                call[name] = packed_on(draw.device, call[name])
        return call

    def verify(self, a: Values, r: Values) -> None:
        assert_layer(r.out, a)

    def cost(self, a: Values) -> Cost:
        """Only the experts that some token chose are read."""
        ids = mapped_ids(a)
        ids = ids[ids >= 0]
        of_experts = size_bytes(a.w1, a.w2, a.w1_bias, a.w2_bias, a.w1_scale, a.w2_scale)
        unread = of_experts * (1 - len(ids.unique()) / len(a.w1))
        flops = 3 * len(ids) * a.w1.shape[1] * a.out.shape[1]
        return Cost(super().cost(a).bytes_moved - unread, flops)
