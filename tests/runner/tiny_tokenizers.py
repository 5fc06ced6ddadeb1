"""Small tokenizers of the two published kinds, whose merges show how a text was split."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>"]


def _bpe(alphabet, merges, **options):
    tokens = [*SPECIAL, *alphabet, *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, **options))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def begin_with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )


def byte_fallback():
    """As Llama 2 has it: `▁` for a space, and a token for each byte of an unknown character."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc12"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("a", "b"), ("1", "2"), ("▁", "▁")]
    tokenizer = _bpe(alphabet, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def byte_level():
    """As GPT-2 has it. `Ġ` is a space, and `aÃ` ends in the middle of a character."""
    merges = [("Ġ", "a"), ("Ġ", "b"), ("a", "b"), ("1", "2"), ("Ġ", "Ġ"), ("a", "Ã"), ("b", "Ġ")]
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
