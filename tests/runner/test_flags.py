"""The `infiniops` command's flags, and its complaints about them."""

import re
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from infini import ops
from infini.ops._commands import _parse, main
from tests.runner.support import edit

# Every abbreviation that tells these apart is a promise, whatever flags join them.
FIRST_FLAGS = {
    "--batch": "2",
    "--device": "cpu",
    "--dtype": "float16",
    "--ignore-generation-config": None,
    "--max-tokens": "3",
    "--model": "folder",
    "--prompt": "-n is what?",
    "--quantize": "int4",
    "--random-weights": "shape",
    "--raw": None,
    "--repetition-penalty": "2",
    "--seed": "4",
    "--temperature": "0.5",
    "--tensor-parallel": None,
    "--top-k": "5",
    "--top-p": "0.5",
}


def parsed(*words):
    return vars(_parse(["generate", *filter(None, words)])) | {"parser": None}


@pytest.mark.parametrize("flag", FIRST_FLAGS)
def test_abbreviations(flag):
    expected = parsed(flag, FIRST_FLAGS[flag])
    assert expected != parsed()
    for short in (flag[:length] for length in range(3, len(flag))):
        if sum(other.startswith(short) for other in FIRST_FLAGS) == 1:
            assert parsed(short, FIRST_FLAGS[flag]) == expected


def test_the_short_flags_of_llama_cpp():
    long = "--model a --prompt b --prompt-file c --max-tokens -1"
    assert parsed("-m", "a", "-p", "b", "-f", "c", "-n", "-1") == parsed(*long.split())


def test_a_text_may_begin_with_a_dash():
    flags = parsed("--stop", "---", "--stop", "-->", "-p", "- a", "--raw", "-n", "2")
    assert (flags["stop"], flags["prompt"], flags["max_tokens"]) == (["---", "-->"], ["- a"], 2)


def test_the_installed_command_and_its_version(capsys):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    command = EntryPoint("infiniops", re.search(r'\ninfiniops = "(.*)"', project)[1], "").load()
    with pytest.raises(SystemExit, match="0"):
        command(["--version"])
    assert capsys.readouterr().out == f"infiniops {ops.__version__}\n"
    assert f'\nversion = "{ops.__version__}"' in project


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "infini.ops", "chat", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--min-p" in result.stdout
    assert not re.search(r"\b(numpy|torch|tokenizers|readline|jinja2)\b", result.stderr)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "Talk with a language model"),
        ("generate --min_p 0.1", "did you mean --min-p?"),
        ("generate hello", "[-p TEXT"),
        ("chat --min-p 2", "--min-p: must be a number between 0 and 1, got '2'"),
        ("chat --presence-penalty nan", "got 'nan'"),
        ("chat -n 0", "a whole number between 1 and"),
        ("chat -n many", "got 'many'"),
        ("chat --stop=", "--stop: must not be empty"),
    ],
)
def test_bad_usage(capsys, words, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert complaint in capsys.readouterr().err


def test_a_system_message(original, generate, assert_refused):
    spelled_out = "<s>[system] Be brief.\n[user] Hi\n[assistant]"
    expected = generate(original, "--raw", "-p", spelled_out)[:2]
    assert generate(original, "--system", "Be brief.", "-p", "Hi")[:2] == expected
    assert_refused(original, "--system", "--raw", flags=["--system", "Be brief.", "--raw"])


@pytest.mark.parametrize(
    "flag", ["--min-p=0.01", "--frequency-penalty=-3", "--presence-penalty=-3"]
)
def test_sampling_flags_change_the_answer(original, generate, flag):
    status, out, _ = generate(original, "--raw", "--seed", "1", flag)
    assert status == 0
    assert out != generate(original, "--raw")[1]


def test_min_p_overrides_the_advised_one(folder, generate):
    greedy = generate(folder, "--raw")[1]
    edit(folder / "generation_config.json", do_sample=True, min_p=1)
    assert generate(folder, "--raw")[1] == greedy
    assert generate(folder, "--raw", "--min-p", "0", "--seed", "1")[1] != greedy


def test_an_answer_that_is_cut_says_why(original, capfd):
    words = ["generate", "-m", str(original), "--raw", "-p"]
    assert main([*words, "x" * 1020, "-n", "-1"]) == 0
    assert "room for 4 tokens" in capfd.readouterr().err
    assert main(["generate", "--random-weights", str(original), "-p", "x"]) == 0
    assert "cut at 256 tokens; --max-tokens" in capfd.readouterr().err
