"""The tokenizer that a GGUF file describes, which gives the ids that llama.cpp gives."""

from collections.abc import Sequence
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from infini.ops.runner.checkpoint.chat_template import ChatTemplate
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.text import Prompt
from infini.ops.runner.checkpoint.tokenizer import LibraryText, blaming, mark_ends
from infini.ops.runner.checkpoint.tokenizer_classes import QWEN2_WORD, SPACE, sentencepiece_decoder

_KEY = "tokenizer.ggml."
_GPT2_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORD = QWEN2_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_NOT_WORDS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN_WORD = "|".join([*_CASED_WORDS, r"\p{N}", _NOT_WORDS])
_GPT4O_WORD = "|".join(
    [*(f"{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _CASED_WORDS), r"\p{N}{1,3}", _NOT_WORDS]
)


class _PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # Applied in turn.
    takes_whole_words: bool = False  # A word that is a token is not merged from its bytes.
    adds_bos: bool = False  # Unless the file says.


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2_WORD,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _PreTokenizer((r"\p{N}", _GPT2_WORD))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((QWEN2_WORD,))),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _PreTokenizer((_LLAMA3_WORD,))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _PreTokenizer((_LLAMA3_WORD,), takes_whole_words=True, adds_bos=True),
    ),
    "gpt-4o": _PreTokenizer((_GPT4O_WORD,)),
    "tekken": _PreTokenizer((_TEKKEN_WORD,), takes_whole_words=True, adds_bos=True),
}
_NAMED_IDS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
# A file names one end token, where `generation_config.json` had several.
_END_TOKENS = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"]
_END_TOKENS += ["<end_of_turn>", "<|return|>", "<|call|>"]


class GgufText(LibraryText):
    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        is_sentencepiece = metadata.choice(f"{_KEY}model", ("gpt2", "llama")) == "llama"
        tokens = metadata.texts(f"{_KEY}tokens")
        kinds = _for_each_token(metadata, "token_type", tokens, TokenType.NORMAL)
        ids = {name: self._id(key, tokens) for name, key in _NAMED_IDS.items()}
        names = {name: tokens[index] for name, index in ids.items() if index is not None}
        with blaming(f"the vocabulary in {metadata.origin} is not a tokenizer"):
            if is_sentencepiece:
                tokenizer, adds_bos = _sentencepiece(metadata, tokens, names.get("unk_token")), True
            else:
                pre = _PRE_TOKENIZERS[metadata.choice(f"{_KEY}pre", (*_PRE_TOKENIZERS,))]
                tokenizer, adds_bos = _byte_level(metadata, tokens, pre), pre.adds_bos
            special = TokenType.CONTROL, TokenType.UNKNOWN
            added = {*special, TokenType.USER_DEFINED}
            tokenizer.add_tokens(
                [
                    AddedToken(token, special=kind in special, normalized=False)
                    for token, kind in zip(tokens, kinds, strict=True)
                    if kind in added
                ]
            )
            flags = {
                "add_bos_token": metadata.flag(f"{_KEY}add_bos_token", default=adds_bos),
                "add_eos_token": metadata.flag(f"{_KEY}add_eos_token"),
            }
            mark_ends(tokenizer, Settings(metadata.origin, flags), names)
        super().__init__(tokenizer, names, metadata.origin)
        self._bos = ids["bos_token"] if flags["add_bos_token"] else None
        ends = [self._id(key, tokens) for key in ("eot", "eom")]
        ends += [end for end, spelling in self.special_tokens.items() if spelling in _END_TOKENS]
        self.end_tokens |= {end for end in ends if end is not None}

    def encode_batch(self, prompts: Sequence[Prompt], *, chat: bool) -> list[list[int]]:
        """Also begins with the BOS token where a chat template leaves it out."""
        start = [] if self._bos is None else [self._bos]
        encoded = super().encode_batch(prompts, chat=chat)
        return [ids if ids[: len(start)] == start else start + ids for ids in encoded]

    def _chat_template(self) -> ChatTemplate | None:
        source = self._metadata.text("tokenizer.chat_template")
        return ChatTemplate(self._metadata.origin, source) if source else None

    def _id(self, name: str, tokens: Sequence[str]) -> int | None:
        key = f"{_KEY}{name}_token_id"
        if self._metadata.values.get(key) in (None, -1, 2**32 - 1):  # Writers' ways to say none.
            return None
        if (index := self._metadata.count(key, minimum=0)) >= len(tokens):
            raise self._metadata.error(key, f"one of the {len(tokens)} tokens")
        return index


def _for_each_token(
    metadata: Settings, name: str, tokens: Sequence[str], default: float
) -> list[float]:
    if not metadata.has(_KEY + name):
        return [default] * len(tokens)
    return metadata.numbers(_KEY + name, len(tokens))


def _longest_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _byte_level(metadata: Settings, tokens: list[str], pre: _PreTokenizer) -> Tokenizer:
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    lines = metadata.texts(f"{_KEY}merges")
    # The library checks every other merge, but panics on one that is longer than any token.
    if _longest_bytes(lines) > _longest_bytes(tokens) + 1:
        raise ValueError("a merge is longer than any token")
    merges = [line.partition(" ")[::2] for line in lines]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in pre.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Settings, tokens: list[str], unknown: str | None) -> Tokenizer:
    """It joins the neighbours whose union has the best score, so each cut of a token is a merge."""
    metadata.require(**{f"{_KEY}remove_extra_whitespaces": False})
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    scores = _for_each_token(metadata, "scores", tokens, 0)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: (-scores[vocab[token]], -len(token)))
        for cut in reversed(range(1, len(token)))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    # A normalizer runs on each stretch between special tokens, and each gets the space.
    adds_space = metadata.flag(f"{_KEY}add_space_prefix", default=True)
    prepend = [normalizers.Prepend(SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = sentencepiece_decoder(strips_space=adds_space)
    return tokenizer
