"""YaRN's frequencies and scales, by hand and against `transformers`."""

import json

import numpy as np
import pytest

from infini.ops.runner.blocks import ModelConfig, Rope, Scope
from infini.ops.runner.blocks.state import Capacity
from infini.ops.runner.checkpoint import PRESETS, Settings
from infini.ops.runner.devices import Ranks
from infini.ops.runner.errors import RunnerError
from tests.runner.support import edit
from tests.runner.test_model_files import assert_same_logits
from tests.support.tiny_models import FAMILIES, YARN, save, tiny_model

LONG_YARN = YARN | {"original_max_position_embeddings": 2048}


def config_with(rope):
    return Settings("config", PRESETS["llama-3-8b"] | {"rope_theta": 10000, "rope_scaling": rope})


def second_row(settings, head_dim=16):
    """The rope, and the cosines and sines of position 1 as complex numbers."""
    rope = Rope(Scope(config_with(settings), Ranks()), head_dim)
    (table,) = rope.state(Capacity(1, 2, 1), "float32")
    cos, sin = table.initial()[1].reshape(2, -1)
    return rope, cos + 1j * sin


@pytest.mark.parametrize(
    ("settings", "frequency", "amplitude"),
    [
        ({}, 0.00625, 1.138629),
        ({"truncate": False}, 0.00505697, 1.138629),
        ({"attention_factor": 0.5}, 0.00625, 0.5),
        ({"factor": None}, 0.00625, 1.138629),
    ],
    ids=str,
)
def test_by_hand(settings, frequency, amplitude):
    _, turns = second_row(LONG_YARN | settings)
    assert np.angle(turns[4]) == pytest.approx(frequency, rel=1e-5)
    assert abs(turns) == pytest.approx(amplitude, rel=1e-6)


def test_deepseek_scales_its_scores_and_not_its_table():
    rope, turns = second_row(LONG_YARN | {"factor": 40, "mscale": 1, "mscale_all_dim": 1}, 64)
    assert rope.score_factor / 192**0.5 == pytest.approx(0.135234, rel=1e-5)
    assert abs(turns) == pytest.approx(1)


def test_the_context_grows_by_the_factor():
    assert ModelConfig.parse(config_with(LONG_YARN | {"factor": 16})).context == 32768
    assert ModelConfig.parse(config_with(LONG_YARN | {"factor": 2})).context == 8192


@pytest.mark.parametrize(
    "settings",
    [
        {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        {"beta_fast": 4, "beta_slow": 4, "truncate": False, "factor": 0.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": None},
        {"mscale": 2.0, "beta_fast": 0},
        {"attention_factor": 0.8, "original_max_position_embeddings": 4},
    ],
    ids=json.dumps,
)
def test_every_key(settings, folder):
    edit(folder / "config.json", rope_parameters=YARN | settings)
    assert_same_logits(folder)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "llama" not in name] + ["qwen3_5"])
def test_added_to_a_config(family, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit(save(tiny_model(family, head_dim=32), tmp_path) / "config.json", rope_scaling=yarn)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"finetuned": True}, "finetuned must be absent when the rope type is yarn"),
        ({"rope_theta": 1}, "rope_theta must be above 1"),
        ({"beta_fast": -1}, "beta_fast.*got -1"),
        ({"truncate": "no"}, "truncate must be true or false"),
        ({"attention_factor": 0}, "attention_factor.*got 0"),
    ],
)
def test_refused(settings, words):
    with pytest.raises(RunnerError, match=words):
        second_row(LONG_YARN | settings)
