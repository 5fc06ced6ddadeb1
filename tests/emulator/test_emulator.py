"""The emulator finds the faults that it is there for: see `faulty_kernels.cc`."""

import pytest

from tests.support import emulator

NO_FAULT, ASSUMES_32_LANES, MISSING_BARRIER, DIVERGENT_SHUFFLE = range(4)
RIGHT, REFUSED = sum(range(256)), -1


@pytest.fixture
def run(request, warp_size):
    return emulator.load(request.config.getoption("emulator"), warp_size).SumThreadNumbers


def test_a_portable_kernel_is_right_at_every_width(run):
    assert run(NO_FAULT) == RIGHT


def test_a_kernel_that_assumes_32_lanes_is_wrong_at_other_widths(run, warp_size):
    assert (run(ASSUMES_32_LANES) == RIGHT) == (warp_size == 32)


def test_a_missing_barrier_gives_a_wrong_result(run):
    assert run(MISSING_BARRIER) != RIGHT


def test_a_shuffle_that_some_lanes_skip_is_refused_and_the_next_launch_works(run):
    assert run(DIVERGENT_SHUFFLE) == REFUSED
    assert run(NO_FAULT) == RIGHT
