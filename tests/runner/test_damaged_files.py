"""Whatever a checkpoint's JSON files hold, `generate` runs or fails in one line."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runner.support import edit, examples, shard

LEAVES = st.sampled_from(
    [None, True, 0, 1, -1, 3, 0.5, 2**40, 10**400, float("nan"), "", "a", "<s>", "\0", "\ud800"]
)
KEYS = st.sampled_from(["content", "name", "default", "special", "0", "-1", "9" * 30, "a_token"])
VALUES = LEAVES | st.lists(LEAVES, max_size=2) | st.dictionaries(KEYS, LEAVES, max_size=2)


@pytest.fixture
def files(folder):
    """Every file that is read, with the keys that a small checkpoint leaves out."""
    shard(folder)
    token = {"content": "<s>", "lstrip": False, "special": True}
    edit(folder / "config.json", torch_dtype=None, transformers_weights=None, tokenizer_class=None)
    edit(folder / "generation_config.json", do_sample=True, top_k=5, eos_token_id=[257])
    edit(
        folder / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        add_prefix_space=False,
        extra_special_tokens={"image_token": token},
    )
    (folder / "added_tokens.json").write_text(json.dumps({"<s>": 256}))
    token_map = {"pad_token": token, "additional_special_tokens": [token]}
    (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    return {file: file.read_text() for file in sorted(folder.glob("*.json"))}


def damaged(data, value, depth):
    """`value` with one part replaced, at most `depth` levels down."""
    if not (depth and value and isinstance(value, dict | list)):
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = damaged(data, value[key], depth - 1)
    return value


@examples(100)
@given(data=st.data())
def test_any_value_anywhere(folder, files, generate, data):
    for file, text in files.items():
        file.write_text(text)
    file = data.draw(st.sampled_from(list(files)))
    depth = data.draw(st.integers(1, 3))
    file.write_text(json.dumps(damaged(data, json.loads(files[file]), depth)))
    status, _, err = generate(folder, "--raw", "--prompt", "a b", "--max-tokens", "2")
    assert status == 0 or (status, err[:7], err.count("\n")) == (1, "error: ", 1)
