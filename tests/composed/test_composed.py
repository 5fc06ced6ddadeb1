"""The kernels of Cambricon and Ascend, over a stand-in for their operator libraries."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "tests.composed.stand_in"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def test_every_native_operator_matches_the_cpu(report):
    statuses = {(name, status, detail) for name, _, _, status, detail in report["outcomes"]}
    assert not [row for row in statuses if row[1] not in ("ok", "absent")]
    assert len({name for name, status, _ in statuses if status == "ok"}) >= 22


def test_copies_to_and_from_the_host(report):
    assert report["round trip"] == [[0, 1, 2], [3, 4, 5]]


def test_an_empty_sum_gives_the_bias(report):
    assert report["empty sum"] == [[1, 1, 1]] * 2


def test_the_sampler_honours_min_p(report):
    assert report["min-p"] == [7] * 8


def test_errors(report):
    assert report["bad id"].startswith("BadIndexError: embedding: indices holds 3")
    assert report["integers"].startswith("UnsupportedError: mul: ")
