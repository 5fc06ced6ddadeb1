"""The tokenizer of a checkpoint in the Hugging Face layout, put together as transformers does."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from tokenizers import AddedToken, Tokenizer, models, processors

from infini.ops.runner.checkpoint.added_tokens import ADDED_TOKENS_FILE, TOKEN_MAP_FILE, AddedTokens
from infini.ops.runner.checkpoint.chat_template import TEMPLATE_FILES, ChatTemplate
from infini.ops.runner.checkpoint.detokenizer import IncrementalDetokenizer
from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings, read_text
from infini.ops.runner.checkpoint.text import Detokenizer, Prompt, Text, messages_of
from infini.ops.runner.checkpoint.tokenizer_classes import TokenizerClass, choose_class
from infini.ops.runner.errors import RunnerError

_TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_END_FLAGS = ("add_bos_token", "add_eos_token")

TOKENIZER_FILES = [
    _TOKENIZER_FILE,
    _CONFIG_FILE,
    TOKEN_MAP_FILE,
    ADDED_TOKENS_FILE,
    *TEMPLATE_FILES,
]


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise RunnerError(f"{failure}: {error}") from error


def _require_utf_8(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise RunnerError(f"the prompt is not UTF-8 at character {error.start}") from error


class LibraryText(Text):
    """Over a tokenizer of the library `tokenizers`. `names` has `bos_token` and its kin."""

    def __init__(self, tokenizer: Tokenizer, names: dict[str, str], origin: str) -> None:
        self._tokenizer, self._names, self._origin = tokenizer, names, origin
        all_added = tokenizer.get_added_tokens_decoder()
        self.special_tokens = {i: token.content for i, token in all_added.items() if token.special}
        end = tokenizer.token_to_id(self._names.get("eos_token", ""))
        self.end_tokens = frozenset([] if end is None else [end])

    def encode_batch(self, prompts: Sequence[Prompt], *, chat: bool) -> list[list[int]]:
        for prompt in prompts:
            for message in messages_of(prompt):
                _require_utf_8(message["content"])
        template = self._chat_template() if chat else None
        if template is not None:
            prompts = template.render(prompts, self._names)
        elif not all(isinstance(prompt, str) for prompt in prompts):
            raise RunnerError(
                f"{self._origin} has no chat template, which chat and --system need: "
                "take an instruction-tuned model, or let generate continue a plain text"
            )
        with blaming(f"the tokenizer in {self._origin} cannot encode the prompt"):
            # A template writes the special tokens itself.
            return [
                self._tokenizer.encode(prompt, add_special_tokens=template is None).ids
                for prompt in prompts
            ]

    def decoder(self, prompt: Sequence[int] = (), spelled: Set[int] = frozenset()) -> Detokenizer:
        return IncrementalDetokenizer(self._tokenizer, self.special_tokens.keys() - spelled, prompt)

    @abstractmethod
    def _chat_template(self) -> ChatTemplate | None: ...


class TokenizerText(LibraryText):
    def __init__(self, files: ModelFiles, config: Settings) -> None:
        self._folder = files.folder
        self._settings = Settings.read(files.folder / _CONFIG_FILE, optional=True)
        with blaming(f"the tokenizer's files in {files.folder} do not fit together"):
            tokenizer, names = _assemble(files, config, self._settings)
        super().__init__(tokenizer, names, str(files.folder))

    def _chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.find(self._folder, self._settings)


def _assemble(
    files: ModelFiles, config: Settings, settings: Settings
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the text of `bos_token` and its kin."""
    settings.require(fast_tokenizer_files=None)  # It would name another tokenizer to read.
    if (files.folder / _TOKENIZER_FILE).exists():
        settings = settings.without(*_END_FLAGS)  # The file's post-processor decides.
    kind = choose_class(config, settings)
    tokenizer = _read_tokenizer(files, kind)
    stored_tokens = tokenizer.get_added_tokens_decoder()
    if kind is not None and not kind.suits(tokenizer):
        kind = None
    if kind is not None:
        settings = settings.with_defaults(kind.defaults)
        tokenizer = kind.rebuild(tokenizer, settings)

    added = AddedTokens.read(files.folder, settings, stored_tokens)
    added.add_to(tokenizer)
    if kind is not None and kind.resets_special_tokens:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in added.special()])
    names = {name: token.content for name, token in added.named.items()}
    if any(map(settings.has, _END_FLAGS)):
        mark_ends(tokenizer, settings, names)
    tokenizer.encode_special_tokens = settings.flag("split_special_tokens")
    # Left over from training, these would silently cut or pad the prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, names


def _read_tokenizer(files: ModelFiles, kind: TokenizerClass | None) -> Tokenizer:
    file = files.folder / _TOKENIZER_FILE
    if file.exists():
        with blaming(f"{file} is not a tokenizer"):
            return Tokenizer.from_str(read_text(file))
    if kind is not None and not kind.is_sentencepiece:
        vocab, merges = files.fetch("vocab.json"), files.fetch("merges.txt")
        if vocab.exists() and merges.exists():
            with blaming(f"{vocab} and {merges.name} are not a tokenizer"):
                return Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    raise RunnerError(
        f"{file} is missing (a tokenizer.model or tekken.json is not read: "
        "transformers' save_pretrained converts one)"
    )


def mark_ends(tokenizer: Tokenizer, settings: Settings, names: dict[str, str]) -> None:
    """Puts a raw prompt between the tokens that `add_bos_token` and `add_eos_token` ask for."""
    before, after = (
        [name] if name in names and settings.flag(f"add_{name}") else []
        for name in ("bos_token", "eos_token")
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, tokenizer.token_to_id(names[name])) for name in before + after],
    )
