"""The attention that `transformers` knows as "infini". Any model may ask for it, so it honours each
argument or raises: the result is that of the model's own "eager" attention."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from infini.ops import UnsupportedError, functional
from infini.ops._frameworks.torch import TORCH
from infini.ops._limits import MAX_HEAD_DIM
from infini.ops.transformers import _stock
from infini.ops.transformers._operands import DTYPES, TYPES, are_supported

NAME = "infini"
_SDPA: Any = _stock.pin(sdpa_attention, "sdpa_attention_forward")[2]
_TORCH_SDPA = (_stock.pin(nn.functional, "scaled_dot_product_attention"),)
# Models pass these to every implementation. A version whose "sdpa" honours one has to name it.
_IGNORED_BY_SDPA = {"sliding_window", "softcap"}.difference(
    _SDPA.__code__.co_varnames + _SDPA.__code__.co_consts if _SDPA else ()
)
# Two would do, but the tensor-core kernels need rows of whole runs of 16 bytes.
_SINK_CHANNELS = 8

# Models hand their keywords down to every layer. These say nothing that the mask does not.
_INERT_OPTIONS = frozenset(
    {
        # For other parts of a model.
        *("cache_params", "cache_position", "past_key_values", "position_ids", "use_cache"),
        *("input_ids", "mm_token_type_ids", "seq_idx", "token_type_ids"),
        *("encoder_attention_mask", "encoder_hidden_states"),
        # For what it returns.
        *("labels", "logits_to_keep", "num_items_in_batch", "return_dict", "shift_labels"),
        *("output_hidden_states", "output_hidden_states_before_downsampling"),
        "output_router_logits",
        # Hints to FlashAttention.
        *("deterministic", "max_length_k", "max_length_q"),
    }
)


def unknown_option(options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        if name not in _INERT_OPTIONS and value is not None and value is not False:
            return name
    return None


def implementation_of(module: Any) -> Any:
    if torch.compiler.is_compiling():
        return module.config._attn_implementation
    # The config's own `__getattribute__` and property cost more than an operator.
    return object.__getattribute__(module.config, "_attn_implementation_internal")


def mask_style(module: Any, options: Mapping[str, Any]) -> str | None:
    """The masks that an attention module gets, "sdpa" or "eager". It is `None` unless plain
    attention with no dropout is all that its configured function would do with `options`."""
    if (module.training and module.attention_dropout) or unknown_option(options):
        return None
    name = implementation_of(module)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is None:
        return "eager" if name == "eager" else None
    return "sdpa" if function is _SDPA or function is attention else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_explicit_mask(python_module: str) -> bool:
    """Whether the models of this file leave causality to the mask. Those that run without one, on
    FlashAttention, do not. Others may have a wrong `is_causal`, or use the mask themselves."""
    if python_module.endswith(".modeling_pegasus_x"):  # It claims FlashAttention all the same.
        return True
    models = [
        each
        for each in getattr(sys.modules.get(python_module), "__dict__", {}).values()
        if isinstance(each, type) and issubclass(each, PreTrainedModel)
        if each.__module__ == python_module
    ]
    return bool(models) and not any(model._supports_flash_attn for model in models)


def _make_mask(*args: Any, **kwargs: Any) -> Any:
    models = type(kwargs.get("config")).__module__.replace(".configuration_", ".modeling_")
    make = eager_mask if _needs_explicit_mask(models) else sdpa_mask
    return make(*args, **kwargs)


def needs_causal_flag(
    module: nn.Module, is_causal: bool | None, mask: Tensor | None, queries: int
) -> bool:
    # `sdpa_mask` gives no mask where causality from the top left, or one query, makes it needless.
    if mask is not None or queries == 1:
        return False
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        return not _needs_explicit_mask(type(module).__module__)
    return bool(is_causal)


def _mask_by_distance(query: Tensor, key: Tensor, causal: bool, window: int | None) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    places = torch.arange(queries, device=query.device) + (0 if causal else keys - queries)
    behind = places[:, None] - torch.arange(keys, device=query.device)
    near = behind.abs() < (window or queries + keys)
    return (near & (behind >= 0) if causal else near)[None, None]


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return torch.where(mask, scores, torch.finfo(scores.dtype).min)
    return scores + mask


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """The whole `[batch, heads, queries, keys]` matrix, in PyTorch's operators."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.transpose(2, 3)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = _masked(scores if bias is None else scores + bias, mask)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks.reshape(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]
    # As in our operators, a query that sees no key gives zeros.
    return weights * mask if mask is not None and mask.dtype == torch.bool else weights


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
    batch, heads, tokens, _ = query.shape
    out = query.new_empty(batch, tokens, heads, value.shape[3])
    arguments = query, key, value, mask, 0.0, causal, scale, True, out.transpose(1, 2)
    TORCH.run("scaled_dot_product_attention", *arguments)
    return out


def _attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, sinks: Tensor
) -> Tensor:
    """The operator that takes masks has no sinks, so a sink becomes one more key, whose value is
    zero. That key alone has ones in two more channels, where each query holds its head's sink."""
    dim, pad = query.shape[3], nn.functional.pad
    scale = dim**-0.5 if scale is None else scale
    # It must stay finite in fp16, since it meets the zeros of the other keys.
    most = torch.finfo(torch.float16).max
    scores = (sinks.float() / scale).clamp(-most, most)[:, None]
    rounded = scores.to(query.dtype)
    query = pad(query, (0, _SINK_CHANNELS))
    query[..., dim], query[..., dim + 1] = rounded, scores - rounded
    mask = pad(mask.expand(*mask.shape[:-1], key.shape[2]), (0, 1), value=mask.dtype == torch.bool)
    key = pad(key, (0, _SINK_CHANNELS, 0, 1))
    key[..., -1, dim : dim + 2] = 1
    return attend(query, key, pad(value, (0, 0, 0, 1)), mask, False, scale)


def _can_attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        are_supported(query, key, value)
        and query.dim() == key.dim() == value.dim() == 4
        and query.shape[0] >= key.shape[0]
        and query.shape[1] >= key.shape[1] == value.shape[1]
        and max(query.shape[3], value.shape[3]) <= MAX_HEAD_DIM
        and (mask is None or (type(mask) in TYPES and mask.dtype in (torch.bool, *DTYPES)))
    )


def _check_options(options: dict[str, Any], mask: Tensor | None) -> None:
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        starts = options.pop(name, None)
        if starts is not None and mask is None and len(starts) > 2:
            raise UnsupportedError(
                f'attention "{NAME}" keeps packed sequences apart only by a mask, got {name} of '
                f"{len(starts) - 1} sequences and no mask. Pass position_ids and use_cache=False"
            )
    if unknown := unknown_option(options):
        raise UnsupportedError(
            f'attention "{NAME}" does not support the argument {unknown}, got a '
            f'{type(options[unknown]).__name__}. Use attn_implementation="eager"'
        )


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`, and the weights if they
    are asked for. `s_aux` holds the sinks. A mask, where there is one, includes the window."""
    mask, queries = attention_mask, query.shape[2]
    _check_options(options, mask)
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    causal = needs_causal_flag(module, is_causal, mask, queries)
    if mask is None and sliding_window and key.shape[2] > sliding_window:
        mask, causal = _mask_by_distance(query, key, causal, sliding_window), False

    is_ours = not dropout and _can_attend(query, key, value, mask)
    has_extras = bool(softcap) or s_aux is not None
    if not (output_attentions or has_extras or is_ours):
        return sdpa_attention.sdpa_attention_forward(
            module, query, key, value, mask, dropout, scaling, causal, position_bias=position_bias
        )
    # The flash operators have the soft cap and the sinks, but take no mask.
    fits_flash = mask is None and position_bias is None and queries <= key.shape[2]
    if has_extras and is_ours and fits_flash and not output_attentions:
        # They align causality at the last key. The keys past the queries are a cache's free room.
        used = queries if causal else key.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (query, key[:, :, :used], value[:, :, :used]))
        return functional.flash_attn_with_kvcache(
            q, k, v, softmax_scale=scaling, causal=causal, softcap=softcap or 0.0, sinks=s_aux
        ), None

    if causal and (output_attentions or has_extras or position_bias is not None):
        mask, causal = _mask_by_distance(query, key, True, None), False
    has_room = query.shape[3] + _SINK_CHANNELS <= MAX_HEAD_DIM
    has_only_sinks = not (softcap or output_attentions) and position_bias is None
    if s_aux is not None and mask is not None and is_ours and has_room and has_only_sinks:
        return _attend_with_sinks(query, key, value, mask, scaling, s_aux), None
    if output_attentions or has_extras:
        weights = _weights(
            query, key, mask, scale=scaling, softcap=softcap, bias=position_bias, sinks=s_aux
        )
        weights = nn.functional.dropout(weights.to(value.dtype), dropout)
        out = weights @ value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return out.transpose(1, 2).contiguous(), weights if output_attentions else None

    mask = mask if position_bias is None else _masked(position_bias, mask)
    return attend(query, key, value, mask, causal, scaling), None


def sdpa(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """What "sdpa" computes, which has no soft cap. It also gives the weights, if asked."""
    arguments = module, query, key, value, attention_mask, dropout, scaling
    others = {name: value for name, value in options.items() if name not in _IGNORED_BY_SDPA}
    wants_weights = bool(others.pop("output_attentions", False))
    is_ours = not dropout and _can_attend(query, key, value, attention_mask)
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", True))
    if position_bias is not None:
        options["position_bias"] = position_bias
    if unknown_option(others) or not (
        (is_ours or wants_weights) and _stock.are_unpatched(_TORCH_SDPA)
    ):
        return _SDPA(*arguments, is_causal, **options)
    return attention(
        *arguments, is_causal, position_bias=position_bias, output_attentions=wants_weights
    )


def in_place_of(function: Any) -> Any:
    return sdpa if function is _SDPA else function


def eager_with_sinks(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    *,
    needs_weights: bool = True,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None] | None:
    """The "eager" attention of gpt-oss, which adds any mask to the scores. It may decline."""
    mask = attention_mask
    if needs_weights or (dropout and module.training) or unknown_option(options):
        return None
    if mask is None or mask.dtype not in DTYPES or not _can_attend(query, key, value, mask):
        return None
    if query.shape[3] + _SINK_CHANNELS > MAX_HEAD_DIM or type(module.sinks) not in TYPES:
        return None
    return _attend_with_sinks(query, key, value, mask, scaling, module.sinks), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _make_mask)
