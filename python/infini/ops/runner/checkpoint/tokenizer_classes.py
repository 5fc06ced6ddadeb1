"""The tokenizer classes of transformers that do not take `tokenizer.json` as it is.

Each keeps the file's vocabulary, merges and post-processor, and has the other steps of its own. The
two can differ: Llama 2's file adds a space after every special token, and its class does not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from infini.ops.runner.checkpoint.settings import Settings

SPACE = "▁"  # As SentencePiece writes it.
QWEN2_WORD = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# Combining marks stay with their letters.
QWEN3_5_WORD = QWEN2_WORD.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)


@dataclass(frozen=True)
class TokenizerClass:
    is_sentencepiece: bool  # If not, it is byte-level.
    defaults: Mapping[str, object]  # For the keys that `tokenizer_config.json` leaves out.
    set_steps: Callable[[Tokenizer, Settings], None]
    resets_special_tokens: bool = False  # Their options, such as `lstrip`, are dropped.

    def suits(self, stored: Tokenizer) -> bool:
        """Some checkpoints name a class of the other kind, whose steps would lose their spaces."""
        model = stored.model
        is_sentencepiece = model.token_to_id(SPACE) is not None
        return isinstance(model, models.BPE) and is_sentencepiece == self.is_sentencepiece

    def rebuild(self, stored: Tokenizer, settings: Settings) -> Tokenizer:
        """A tokenizer with no added tokens yet. It takes over the model of `stored`."""
        model = stored.model
        model.byte_fallback = model.fuse_unk = self.is_sentencepiece
        model.dropout = model.unk_token = None
        model.ignore_merges = False
        tokenizer = Tokenizer(model)
        if stored.post_processor is not None:
            tokenizer.post_processor = stored.post_processor
        self.set_steps(tokenizer, settings)
        return tokenizer


def sentencepiece_decoder(*, strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=int(strips_space))])


def _set_sentencepiece_steps(tokenizer: Tokenizer, scheme: str, *, strips_space: bool) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(strips_space=strips_space)


def _set_llama_steps(tokenizer: Tokenizer, settings: Settings) -> None:
    adds_space = settings.flag("add_prefix_space", default=True)
    scheme = "always" if settings.flag("legacy") else "first"
    _set_sentencepiece_steps(tokenizer, scheme if adds_space else "never", strips_space=adds_space)


def _set_code_llama_steps(tokenizer: Tokenizer, settings: Settings) -> None:
    adds_space = settings.flag("add_prefix_space", default=True)
    _set_sentencepiece_steps(tokenizer, "first" if adds_space else "never", strips_space=True)


def _set_gpt2_steps(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(settings.flag("add_prefix_space"))
    tokenizer.decoder = decoders.ByteLevel()


def _set_gemma_steps(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = sentencepiece_decoder(strips_space=False)


def _set_qwen_steps(word: str, tokenizer: Tokenizer, settings: Settings) -> None:
    words = pre_tokenizers.Split(Regex(word), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(settings.flag("add_prefix_space"), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_QWEN_TOKENS = dict.fromkeys(["unk_token", "eos_token", "pad_token"], "<|endoftext|>")
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}

_CLASSES = {
    "LlamaTokenizer": TokenizerClass(
        is_sentencepiece=True, defaults=_LLAMA_TOKENS, set_steps=_set_llama_steps
    ),
    "CodeLlamaTokenizer": TokenizerClass(
        is_sentencepiece=True,
        defaults={**_LLAMA_TOKENS, **_INFILLING_TOKENS, "add_bos_token": True},
        set_steps=_set_code_llama_steps,
    ),
    "GPT2Tokenizer": TokenizerClass(
        is_sentencepiece=False,
        defaults=dict.fromkeys(["unk_token", "bos_token", "eos_token"], "<|endoftext|>"),
        set_steps=_set_gpt2_steps,
    ),
    "Qwen2Tokenizer": TokenizerClass(
        is_sentencepiece=False,
        defaults=_QWEN_TOKENS,
        set_steps=partial(_set_qwen_steps, QWEN2_WORD),
        resets_special_tokens=True,
    ),
    "Qwen3_5Tokenizer": TokenizerClass(
        is_sentencepiece=False,
        defaults=_QWEN_TOKENS,
        set_steps=partial(_set_qwen_steps, QWEN3_5_WORD),
    ),
    "GemmaTokenizer": TokenizerClass(
        is_sentencepiece=True, defaults=_GEMMA_TOKENS, set_steps=_set_gemma_steps
    ),
}
# For a checkpoint that names no class.
_DEFAULT_CLASSES = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}


def choose_class(config: Settings, settings: Settings) -> TokenizerClass | None:
    """As `AutoTokenizer` chooses. `None` takes `tokenizer.json` as it is."""
    name = settings.text("tokenizer_class") or config.text("tokenizer_class") or ""
    model_type = config.text("model_type")
    if model_type in ("deepseek_v3", "granite", "granitemoe", "mistral", "mixtral"):
        return None
    if model_type == "qwen2":
        name = "Qwen2Tokenizer"
    name = name or _DEFAULT_CLASSES.get(model_type or "", "")
    return _CLASSES.get(name.removesuffix("Fast"))
