"""Lays a checkpoint's tensors out for the forward pass, keeping only this rank's share.

Q, K and V become one matrix, and so do gate and up, which makes each group one product.

Under tensor parallelism a rank has some KV heads with their query heads, and some of the MLP's
width. It holds the rows that make those and the columns that consume them, so the products that
return to the hidden size give partial sums. The embedding and the output head are split by columns.
"""

import math
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from infini.ops.runner.arrays import Array, Arrays, require_memory
from infini.ops.runner.checkpoint import Source
from infini.ops.runner.config import ModelConfig
from infini.ops.runner.errors import RunnerError
from infini.ops.runner.ranks import Ranks

_ALL = slice(None)


@dataclass(frozen=True)
class Layer:
    attention_norm: Array  # [hidden]
    qkv: Array  # [(heads + 2 * kv_heads) * head_dim, hidden]
    output: Array  # [hidden, heads * head_dim]
    mlp_norm: Array  # [hidden]
    gate_up: Array  # [2 * intermediate, hidden]
    down: Array  # [hidden, intermediate]
    qkv_bias: Array | None = None
    output_bias: Array | None = None
    gate_up_bias: Array | None = None
    down_bias: Array | None = None
    query_norm: Array | None = None  # [head_dim]
    key_norm: Array | None = None


@dataclass(frozen=True)
class Weights:
    """The sizes here are this rank's; those in `config` are the whole model's."""

    config: ModelConfig
    dtype: str
    num_heads: int
    num_kv_heads: int
    intermediate_size: int
    columns: slice  # The part of the hidden size that `embedding` and `head` cover.
    layers: list[Layer]
    embedding: Array  # [vocab, columns]
    final_norm: Array  # [hidden]
    head: Array  # [vocab, columns]


@dataclass(frozen=True)
class _Piece:
    """A part of a stored tensor. Pieces are joined along their rows."""

    name: str
    shape: tuple[int, ...]
    part: tuple[slice, ...] = (_ALL,)

    @property
    def part_shape(self) -> tuple[int, ...]:
        return np.broadcast_to(0, self.shape)[self.part].shape


def _layer_pieces(config: ModelConfig, ranks: Ranks) -> dict[str, list[_Piece]]:
    """The pieces of each field of `Layer`."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
    q_share = ranks.share(config.num_kv_heads, q_width // config.num_kv_heads)
    kv_share = ranks.share(config.num_kv_heads, head_dim)
    inner_share = _aligned_share(ranks, inner)
    fields = {
        "attention_norm": [_Piece("input_layernorm.weight", (hidden,))],
        "qkv": [
            _Piece("self_attn.q_proj.weight", (q_width, hidden), (q_share,)),
            _Piece("self_attn.k_proj.weight", (kv_width, hidden), (kv_share,)),
            _Piece("self_attn.v_proj.weight", (kv_width, hidden), (kv_share,)),
        ],
        "output": [_Piece("self_attn.o_proj.weight", (hidden, q_width), (_ALL, q_share))],
        "mlp_norm": [_Piece("post_attention_layernorm.weight", (hidden,))],
        "gate_up": [
            _Piece("mlp.gate_proj.weight", (inner, hidden), (inner_share,)),
            _Piece("mlp.up_proj.weight", (inner, hidden), (inner_share,)),
        ],
        "down": [_Piece("mlp.down_proj.weight", (hidden, inner), (_ALL, inner_share))],
    }
    biased = {
        "qkv": config.qkv_bias,
        "output": config.output_bias,
        "gate_up": config.mlp_bias,
        "down": config.mlp_bias,
    }
    for field in filter(biased.get, biased):
        fields[f"{field}_bias"] = [
            _Piece(piece.name.replace(".weight", ".bias"), piece.shape[:1], piece.part[:1])
            for piece in fields[field]
        ]
    if config.qk_norm:
        fields["query_norm"] = [_Piece("self_attn.q_norm.weight", (head_dim,))]
        fields["key_norm"] = [_Piece("self_attn.k_norm.weight", (head_dim,))]
    return fields


def _aligned_share(ranks: Ranks, width: int) -> slice:
    """Cuts at multiples of 64 where it can, so that the kernels keep their vector loads."""
    unit = 64 if width % 64 == 0 and width >= 64 * ranks.size else 1
    return ranks.share(width // unit, unit)


def _plan(source: Source, ranks: Ranks) -> dict[str, list[list[_Piece]]]:
    """For each field of `Layer` and `Weights`, the pieces of each of its instances."""
    config = source.config
    plan = {
        field: [
            [_Piece(f"model.layers.{layer}.{p.name}", p.shape, p.part) for p in pieces]
            for layer in range(config.num_layers)
        ]
        for field, pieces in _layer_pieces(config, ranks).items()
    }
    table = (config.vocab_size, config.hidden_size)
    columns = (_ALL, _aligned_share(ranks, config.hidden_size))
    plan["embedding"] = [[_Piece("model.embed_tokens.weight", table, columns)]]
    plan["final_norm"] = [[_Piece("model.norm.weight", table[1:])]]
    if not config.tied_embeddings or source.has("lm_head.weight"):
        plan["head"] = [[_Piece("lm_head.weight", table, columns)]]
    return plan


def load_weights(source: Source, arrays: Arrays, ranks: Ranks, dtype: str | None = None) -> Weights:
    config = source.config
    if ranks.size > config.num_kv_heads:
        raise RunnerError(f"{ranks.size} ranks cannot share {config.num_kv_heads} KV heads")
    plan = _plan(source, ranks)
    pieces = [piece for instances in plan.values() for joined in instances for piece in joined]
    source.check({piece.name: piece.shape for piece in pieces})
    dtype = dtype or source.dtype()
    element_bytes = np.dtype(dtype).itemsize
    total_bytes = element_bytes * sum(math.prod(piece.part_shape) for piece in pieces)
    require_memory(arrays, total_bytes, f"the {dtype} weights")

    loaded = {}
    hidden_bar = None if ranks.is_first else True  # `None` shows it on a terminal only.
    with tqdm(
        desc="loading",
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=hidden_bar,
    ) as progress:
        for field, instances in plan.items():
            # All layers share one allocation, large enough for the system to use huge pages.
            shapes = [piece.part_shape for piece in instances[0]]
            rows = sum(shape[0] for shape in shapes)
            loaded[field] = arrays.zeros((len(instances), rows, *shapes[0][1:]), dtype)
            if field in ("output_bias", "down_bias") and not ranks.is_first:
                continue  # These join a sum over the ranks, so all but one stay zero.
            for out, joined in zip(loaded[field], instances, strict=True):
                for piece, shape in zip(joined, shapes, strict=True):
                    source.read(piece.name, piece.part, arrays, out[: shape[0]])
                    out = out[shape[0] :]
                    progress.update(element_bytes * math.prod(shape))

    embedding, final_norm = loaded.pop("embedding")[0], loaded.pop("final_norm")[0]
    head = loaded.pop("head")[0] if "head" in loaded else embedding
    num_heads = loaded["output"].shape[-1] // config.head_dim
    return Weights(
        config=config,
        dtype=dtype,
        num_heads=num_heads,
        num_kv_heads=num_heads * config.num_kv_heads // config.num_heads,
        intermediate_size=loaded["down"].shape[-1],
        columns=_aligned_share(ranks, config.hidden_size),
        layers=[
            Layer(**{field: stack[layer] for field, stack in loaded.items()})
            for layer in range(config.num_layers)
        ],
        embedding=embedding,
        final_norm=final_norm,
        head=head,
    )
