import math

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
from infini.ops._records.experts.layer_reference import mapped_ids


def _ids_and_map(draw: Draw, shape: tuple[int, int], experts: int) -> Arguments:
    expert_map = draw.maybe(draw.indices([experts], experts, -1))
    return {"topk_ids": draw.indices(shape, experts, -1), "expert_map": expert_map}


class MoeSum(Record):
    def sample(self, make: Make) -> Arguments:
        return {"input": make.values(TOKENS, 2, WIDTH), "output": make.out(TOKENS, WIDTH)}

    def random(self, draw: Draw) -> Arguments:
        shape = draw.size(9), draw.size(9), draw.size(256)
        x = draw.values(shape, draw.float_dtype(), (math.nan, math.inf))
        ids = _ids_and_map(draw, shape[:2], 5) if draw.flag() else {}
        return {"input": x, "output": poisoned(shape[::2], x.dtype)} | ids

    def verify(self, a: Values, r: Values) -> None:
        terms = a.input.double()
        if a.topk_ids is not None:
            terms = terms.masked_fill(mapped_ids(a)[..., None] < 0, 0)
        assert_close(r.output, terms.sum(1), scale=1, terms=terms.shape[1])


def assert_aligned(
    actual: list[torch.Tensor],
    experts_by_position: list[int],
    block_size: int,
    block_map: list[int] | None = None,
) -> None:
    size = len(experts_by_position)
    runs: dict[int, list[int]] = {}
    for position, expert in enumerate(experts_by_position):
        runs.setdefault(expert, []).append(position)
    positions: list[int] = []
    blocks: list[int] = []
    for expert in sorted(expert for expert in runs if expert >= 0):
        positions += runs[expert] + [size] * (-len(runs[expert]) % block_size)
        shown = expert if block_map is None else max(block_map[expert], -1)
        blocks += [shown] * (len(positions) // block_size - len(blocks))
    assert_close(actual[2], [len(positions)])
    assert_close(actual[0], positions + [size] * (len(actual[0]) - len(positions)))
    assert_close(actual[1], blocks + [-1] * (len(actual[1]) - len(blocks)))


class MoeAlignBlockSize(Record):
    dtypes = ("int32", "int64", "uint32")

    def sample(self, make: Make) -> Arguments:
        ids = make.ints([0, 2], [1, 2], [3, 0], [2, 1], [2, 3]).to(make.dtype)
        sizes = {"sorted_token_ids": 22, "experts_ids": 6, "num_tokens_post_pad": 1}
        outputs = {name: make.out(size, dtype=torch.int32) for name, size in sizes.items()}
        return {"topk_ids": ids, "num_experts": 4, "block_size": 4} | outputs

    def random(self, draw: Draw) -> Arguments:
        experts, block = draw.size(129, 1), draw.size(17, 1)
        ids = _ids_and_map(draw, (draw.size(256), draw.size(8)), experts)
        room = ids["topk_ids"].numel() + experts * (block - 1)
        sizes = {"sorted_token_ids": room, "experts_ids": room // block, "num_tokens_post_pad": 1}
        outputs = {name: poisoned([size], draw.index_dtype()) for name, size in sizes.items()}
        options = {"block_size": block, "ignore_invalid_experts": draw.flag()}
        return ids | {"num_experts": experts} | options | outputs

    def verify(self, a: Values, r: Values) -> None:
        outputs = [r.sorted_token_ids, r.experts_ids, r.num_tokens_post_pad]
        if a.expert_map is None or a.ignore_invalid_experts:
            assert_aligned(outputs, mapped_ids(a).flatten().tolist(), a.block_size)
        else:
            ids = a.topk_ids.flatten().tolist()
            assert_aligned(outputs, ids, a.block_size, a.expert_map.tolist())
