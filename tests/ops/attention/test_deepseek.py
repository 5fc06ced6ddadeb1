"""DeepSeek-V3's attention, built from the latent operators, against that of `transformers`."""

import math

import pytest
import torch

from infini import ops
from tests.support import cases
from tests.support.attention import nans, page_table

modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

HEADS, PLAIN, ROTATED, LATENT, VALUE = 2, 128, 64, 512, 128
HIDDEN, PAGE, TOKENS = 48, 8, 45
# YaRN by a factor of 40 makes the scale, and leaves the cosines and sines as they are.
SCALE = (1 + 0.1 * math.log(40)) ** 2 / math.sqrt(PLAIN + ROTATED)


class Model:
    """One sequence through the stock layer, and what a server computes around attention."""

    def __init__(self):
        yarn = {"factor": 40.0, "original_max_position_embeddings": 4096}
        yarn |= {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
        config = modeling.DeepseekV3Config(
            hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            q_lora_rank=None,
            max_position_embeddings=40 * 4096,
            rope_parameters=yarn,
            attn_implementation="eager",
        )
        self.layer = layer = modeling.DeepseekV3Attention(config, 0).requires_grad_(False)
        layer.q_proj.weight *= 4  # So that a few keys stand out.
        hidden = torch.randn(1, TOKENS, HIDDEN)
        cos, sin = modeling.DeepseekV3RotaryEmbedding(config)(hidden, torch.arange(TOKENS)[None])
        mask = torch.full((TOKENS, TOKENS), -math.inf).triu(1)
        self.expected = layer(hidden, (cos, sin), mask)[0][0]

        self.q = layer.q_proj(hidden[0]).view(TOKENS, HEADS, -1)
        kv_c, self.k_pe = layer.kv_a_proj_with_mqa(hidden[0]).split(LATENT, 1)
        self.kv_c = layer.kv_a_layernorm(kv_c)
        angles = torch.cat([cos[0, :, : ROTATED // 2], sin[0, :, : ROTATED // 2]], 1)
        turned = self.q[..., PLAIN:], self.k_pe[:, None]
        ops.rotary_embedding(torch.arange(TOKENS), *turned, ROTATED, angles, False)
        self.w_k, self.w_v = layer.kv_b_proj.weight.view(HEADS, -1, LATENT).split(PLAIN, 1)


class Server:
    def __init__(self, target, model, dtype, kv_cache_dtype):
        self.target, self.model, self.dtype = target, model, dtype
        self.table, pages = page_table([TOKENS], PAGE)
        self.slots = (self.table[0, :, None] * PAGE + torch.arange(PAGE)).flatten()
        stored = dtype if kv_cache_dtype == "auto" else torch.float8_e4m3fn
        self.cache = target.inout(nans((pages, PAGE, LATENT + ROTATED), stored))
        self.format = {"scale": target.input([0.25]), "kv_cache_dtype": kv_cache_dtype}

    def place(self, values):
        return self.target.input(values.to(self.dtype))

    def write(self, rows):
        new = self.place(self.model.kv_c[rows]), self.place(self.model.k_pe[rows])
        slots = self.target.input(self.slots[rows])
        self.target.run(ops.concat_and_cache_mla, *new, slots, **self.format, kv_cache=self.cache)

    def attend_expanded(self, q, kv_c, k_pe, causal):
        k_plain, v = (
            torch.einsum("tc,hdc->thd", kv_c, w) for w in (self.model.w_k, self.model.w_v)
        )
        k = torch.cat([k_plain, k_pe[:, None].expand(-1, HEADS, -1)], -1)
        out = self.target.output((len(q), HEADS, VALUE), self.dtype)
        lse = self.target.output((HEADS, len(q)), torch.float32)
        offsets = (self.target.input([0, len(x)]) for x in (q, k))
        self.target.run(
            ops.flash_attn_varlen_func,
            *(*map(self.place, (q, k, v)), *offsets, None, None, len(q), len(k)),
            softmax_scale=SCALE,
            causal=causal,
            return_attn_probs=True,
            out=out,
            softmax_lse=lse,
        )
        return out, lse

    def prefill(self, rows, chunk=12):
        """The new tokens see each other, and then the cached ones a chunk at a time."""
        q, kv_c, k_pe = (x[rows] for x in (self.model.q, self.model.kv_c, self.model.k_pe))
        state = self.attend_expanded(q, kv_c, k_pe, causal=True)
        for first in range(0, rows.start, chunk):
            slots = self.target.input(self.slots[first : min(first + chunk, rows.start)])
            cached = self.target.output((len(slots), LATENT + ROTATED), self.dtype)
            self.target.run(ops.gather_mla_cache, self.cache, slots, **self.format, out=cached)
            part = self.attend_expanded(q, *cached.cpu().float().split(LATENT, 1), causal=False)
            self.target.run(ops.merge_attn_states, *part, *state, *state)
        self.write(rows)
        return state[0].cpu().float()

    def decode(self, rows):
        """The keys' projection is absorbed by the queries, and the values' follows attention."""
        self.write(rows)
        q_plain, q_pe = self.model.q[rows].split(PLAIN, -1)
        q = torch.cat([torch.einsum("thd,hdc->thc", q_plain, self.model.w_k), q_pe], -1)
        out = self.target.output((1, len(q), HEADS, LATENT), self.dtype)
        indices = self.target.input(self.table), self.target.input([rows.stop])
        options = {"head_dim_v": LATENT, "softmax_scale": SCALE, "causal": True, "out": out}
        arguments = self.place(q[None]), self.cache, *indices
        self.target.run(ops.flash_mla_with_kvcache, *arguments, **self.format, **options)
        return torch.einsum("thc,hdc->thd", out[0].cpu().float(), self.model.w_v)


# Errors are of a token's result, relative to its norm. Each bound is a few roundings to the format.
@pytest.mark.one_width
@cases(
    "dtype, kv_cache_dtype, bound",
    [
        (torch.float32, "auto", 2**-17),
        (torch.float16, "auto", 2**-8),
        (torch.float16, "fp8", 2**-2),
    ],
)
def test_chunked_prefill_and_absorbed_decode(target, dtype, kv_cache_dtype, bound):
    model = Model()
    assert model.layer.scaling == pytest.approx(SCALE) == pytest.approx(0.135234, abs=1e-6)
    server = Server(target, model, dtype, kv_cache_dtype)
    heads = [server.prefill(slice(0, 21)), server.prefill(slice(21, 41))]
    heads += [server.decode(slice(41, 42)), server.decode(slice(42, TOKENS))]
    error = model.layer.o_proj(torch.cat(heads).flatten(1)) - model.expected
    assert (error.norm(dim=1) / model.expected.norm(dim=1)).max() < bound
