"""The kinds of module that we recognize, and what stands in for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from infini.ops.transformers import _experts, _latent, _modules, _norms, _products, _rope, _routers


class Kind(NamedTuple):
    label: str
    """What the report calls it."""
    accelerated: Callable[..., Any] | None
    """What replaces `forward`, if anything does. It declines by returning `None`."""
    inputs: int | None = None
    """Where models disagree on the arguments' names, how many it takes, by position alone."""
    parameters: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()
    """The functions beside the class whose work we do too."""
    methods: tuple[str, ...] = ()
    """Those of the class, likewise."""
    torch_functions: tuple[str, ...] = ()
    """Those of `torch.nn.functional`."""
    stands_for: str | None = None
    """The kind whose place it may take in a parent."""
    needs: tuple[str, ...] = ()
    """What its `forward` reads, unless this version of `transformers` builds it in another way."""
    skips_children: bool = False
    """Whether it may do their work without calling them."""
    runs_own_code: bool = False
    """Whether a call that is declined goes to `_own_code`, and not to the stock code."""
    takes_fp8: bool = False


def _norm(accelerated: Callable[..., Any], **traits: Any) -> Kind:
    return Kind("norm", accelerated, 1, ("weight",), **traits)


def _router(accelerated: Callable[..., Any] | None) -> Kind:
    return Kind("router", accelerated, 1, ("weight",), torch_functions=("linear", "softmax"))


_SDPA = ("scaled_dot_product_attention",)
_ROTATION = ("apply_rotary_pos_emb", "rotate_half")

KINDS = {
    "linear": Kind("linear", _products.linear, 1, ("weight", "bias"), torch_functions=("linear",)),
    "transposed linear": Kind("linear", _products.transposed_linear, 1),
    "fp8 linear": Kind(
        "fp8 linear", _products.fp8_linear, 1, helpers=("fp8_linear",), takes_fp8=True
    ),
    "convolution": Kind(
        "convolution",
        _products.convolution,
        1,
        methods=("_conv_forward",),
        torch_functions=("conv1d", "conv2d", "conv3d"),
    ),
    "norm": _norm(_norms.llama),
    "norm in fp32": _norm(_norms.in_fp32, stands_for="norm"),
    "Llama 4 norm": _norm(_norms.llama4),
    "Gemma norm": _norm(_norms.gemma),
    "Gemma 4 norm": _norm(_norms.gemma4),
    "weightless norm": _norm(_norms.weightless),
    "Cohere norm": _norm(_norms.cohere),
    "layer norm": _norm(_norms.torch_layer_norm, torch_functions=("layer_norm",)),
    "PyTorch's RMS norm": _norm(_norms.torch_rms_norm, torch_functions=("rms_norm",)),
    "gated norm": Kind("gated norm", _norms.gated, 2, torch_functions=("silu",)),
    "activation": Kind("activation", None, torch_functions=("silu",)),
    "gated MLP": Kind("gated MLP", _modules.mlp_forward, 1, skips_children=True),
    # Alone, it has nothing to gain. A sparse MLP does its work.
    "router": _router(None),
    "softmax router": _router(_routers.softmax),
    "biased router": _router(_routers.biased),
    "grouped router": _router(_routers.grouped),
    "experts": Kind(
        "experts",
        _modules.experts_forward,
        parameters=_experts.WEIGHTS,
        torch_functions=("linear",),
        needs=_experts.WEIGHTS,
        skips_children=True,
    ),
    "clamped experts": Kind("experts", _experts.clamped_forward, 3),
    "fp8 experts": Kind(
        "fp8 experts",
        _experts.fp8_forward,
        helpers=("fp8_linear",),
        skips_children=True,
        takes_fp8=True,
    ),
    "sparse MLP": Kind(
        "sparse MLP",
        _modules.sparse_mlp_forward,
        1,
        stands_for="gated MLP",
        needs=("experts",),
        skips_children=True,
    ),
    "rotary": Kind("rotary", _rope.rotary_forward),
    "attention": Kind(
        "attention",
        _modules.attention_forward,
        helpers=(*_ROTATION, "eager_attention_forward", "repeat_kv"),
        torch_functions=_SDPA,
        skips_children=True,
    ),
    "latent attention": Kind(
        "latent attention", _latent.attention, torch_functions=_SDPA, runs_own_code=True
    ),
    "attention with sinks": Kind("attention", None, runs_own_code=True),
    "other attention": Kind("attention", None, runs_own_code=True),
    "delta rule": Kind("delta rule", None, runs_own_code=True),
    "causal convolution": Kind("causal convolution", None, runs_own_code=True),
    "decoder layer": Kind("decoder layer", _modules.layer_forward, skips_children=True),
    "layer with sinks": Kind("decoder layer", _modules.layer_with_sinks_forward),
}

# Children are checked in this order, so the likeliest to have an adapter come first.
KINDS_BY_CHILD_NAME = {
    "self_attn": "attention",
    **dict.fromkeys(("mlp", "block_sparse_moe"), "gated MLP"),
    **dict.fromkeys(("gate", "router"), "router"),
    "experts": "experts",
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "linear"),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "linear"),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"), "norm"),
    "act_fn": "activation",
}
