"""However a tokenizer's files overlap or disagree, a prompt gets the ids of `AutoTokenizer`."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from infini.ops._commands.generate import DEFAULT_MODEL
from infini.ops.runner.checkpoint import Checkpoint
from tests.runner.support import examples
from tests.runner.tiny_tokenizers import SPECIAL, begin_with_bos, byte_fallback, byte_level

TOKENS = [*SPECIAL, "<x>", "<y>", "<|endoftext|>"]
NAMES = st.sampled_from(TOKENS)
PROMPTS = [
    "ab 12 b  a's e\u0301 é\n\n模",
    " a",
    "".join(f"a {token} b{token}a" for token in TOKENS),
    "".join(TOKENS),
]
TEMPLATE = (
    "{{ bos_token }}{{ messages[0].content }} {{ eos_token }}a{{ pad_token }}{{ tool_token }}"
)
CLASSES = {
    byte_fallback: ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"],
    byte_level: ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer"],
}
MODEL_TYPES = {
    byte_fallback: ["llama", "mistral", "mixtral", "gemma3", "gemma3_text"],
    byte_level: [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "granite",
        "granitemoe",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "gpt_oss",
        "deepseek_v3",
    ],
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")


def assert_same_ids(model, *, chat=True):
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    ours = Checkpoint(str(model)).text()
    expected = theirs(PROMPTS)["input_ids"]
    assert ours.encode_batch(PROMPTS, chat=False) == expected
    assert ours.end_tokens == {theirs.eos_token_id} - {None}
    # `skip_special_tokens` misses those that the normalizer changes.
    special = {index for index, token in theirs.added_tokens_decoder.items() if token.special}
    for ids in expected:
        decoder = ours.decoder()
        text = "".join(map(decoder, ids)) + decoder.finish()
        assert text == theirs.decode([token for token in ids if token not in special])
    if chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        expected = theirs.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        assert ours.encode_batch(PROMPTS, chat=True) == expected


def some_of(**optional):
    return st.fixed_dictionaries({}, optional=optional)


def token_objects(*flags, **fixed):
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word", *flags], st.booleans())
    fixed = {key: st.just(value) for key, value in fixed.items()}
    return st.fixed_dictionaries({"content": NAMES, **fixed}, optional=flags)


def special_tokens(objects, **others):
    return some_of(
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"], NAMES | objects | st.none()),
        additional_special_tokens=st.lists(NAMES, max_size=2),
        **others,
    )


@st.composite
def tokenizer_files(draw):
    kind = draw(st.sampled_from([byte_fallback, byte_level]))
    tokenizer = kind()
    if draw(st.booleans()):
        begin_with_bos(tokenizer)
    tokenizer.add_tokens(draw(st.lists(NAMES, max_size=2)))
    ids = st.integers(tokenizer.get_vocab_size(), tokenizer.get_vocab_size() + 2)
    classes = st.sampled_from([*CLASSES[kind], "PreTrainedTokenizerFast"])
    flags = ["add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"]
    settings = special_tokens(
        token_objects("special", __type="AddedToken"),
        tokenizer_class=classes,
        tool_token=NAMES,
        extra_special_tokens=st.lists(NAMES, max_size=2) | some_of(image_token=NAMES),
        added_tokens_decoder=st.dictionaries(ids, token_objects("special"), max_size=3),
        **dict.fromkeys(flags, st.booleans()),
    )
    config = {"model_type": draw(st.sampled_from(MODEL_TYPES[kind]))}
    older_files = {
        # Were this `tool_token` in no vocabulary, CodeLlama's class would give it another new id.
        "special_tokens_map.json": special_tokens(token_objects(), tool_token=st.just("<unk>")),
        "added_tokens.json": st.dictionaries(NAMES, ids, max_size=2),
    }
    return {
        "config.json": config | draw(some_of(tokenizer_class=classes)),
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": draw(settings),
        "chat_template.jinja": TEMPLATE,
        **draw(some_of(**older_files)),
    }


@examples(50)
@given(files=tokenizer_files())
def test_any_mix_of_files(tmp_path_factory, files):
    write(folder := tmp_path_factory.mktemp("tokenizer"), files)
    assert_same_ids(folder)


@pytest.mark.parametrize("flags", [{}, {"add_bos_token": True, "add_eos_token": True}])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocabulary_and_merges_with_no_tokenizer_json(tmp_path, name, flags):
    byte_level().model.save(str(tmp_path))
    settings = {"tokenizer_class": name, "bos_token": "<s>", **flags}
    write(tmp_path, {"config.json": {"model_type": "llama"}, "tokenizer_config.json": settings})
    assert_same_ids(tmp_path, chat=False)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "c"}]}},
        {"tokenizer_config.json": {"chat_template": {"tool_use": "t", "default": "c"}}},
        {"tokenizer_config.json": {"chat_template": "c"}, "chat_template.jinja": "f"},
        {"chat_template.jinja": "f", "additional_chat_templates/default.jinja": "d"},
        {"chat_template.jinja": "f", "additional_chat_templates/tool_use.jinja": "t"},
        {"chat_template.jinja": "a\n  {% generation %}\n b{% endgeneration %}\n{{ tools }}\n"},
        {"chat_template.jinja": "{{ messages | tojson(indent=1) }}{{ strftime_now('%%') }}"},
        {"chat_template.jinja": "{% for i in range(9) %}{{ i }}{% break %}{% endfor %}"},
    ],
    ids=["list", "object", "file", "folder", "others", "generation", "filters", "break"],
)
def test_chat_template(tmp_path, files):
    write(tmp_path, {"config.json": {"model_type": "llama"}, **files})
    byte_level().save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path)


def test_a_class_of_the_wrong_kind_does_not_lose_the_spaces(tmp_path):
    """transformers does lose them, except for a few models that it knows by name."""
    settings = {"tokenizer_class": "LlamaTokenizerFast"}
    write(tmp_path, {"config.json": {"model_type": "llama"}, "tokenizer_config.json": settings})
    byte_level().save(str(tmp_path / "tokenizer.json"))
    assert (
        Checkpoint(str(tmp_path)).text().encode("a b", chat=False) == byte_level().encode("a b").ids
    )


@pytest.mark.network
def test_published_tokenizer():
    assert_same_ids(DEFAULT_MODEL)
