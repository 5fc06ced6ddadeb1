"""CPU threads: any number gives the same bits, and a fork does not hang."""

import concurrent.futures
import os
import subprocess
import sys

import pytest
import torch

from infini import ops
from tests.support import FLOATS, assert_same_bits, cases

FORKING_SCRIPT = """
import os, signal, sys
import torch

def multiply():
    from infini import ops
    ops.linear(x, x, None, out)
    return bool((out.numpy() == 512).all())

x, out = torch.ones(512, 512), torch.empty(512, 512)
torch.ones(2**22).sum()  # Starts OpenMP's threads, which a child does not inherit.
if sys.argv[1] == "parent":
    assert multiply()
    out.zero_()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if multiply() else 1)
assert multiply()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def linear(input, weight):
    out = input.new_full((len(input), len(weight)), torch.nan)
    ops.linear(input, weight, None, out)
    return out


@cases("dtype", FLOATS)
@cases("m", [1, 9, 150])
def test_the_number_of_threads_changes_no_bit(set_threads, m, dtype):
    input, weight = torch.randn(m, 1100).to(dtype), torch.randn(333, 1100).to(dtype)
    results = []
    for threads in (1, 3, 7):
        set_threads(threads)
        results.append(linear(input, weight))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_calls_from_several_threads_at_once():
    inputs, weight = torch.randn(12, 40, 512), torch.randn(256, 512)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda input: linear(input, weight), inputs))
    for input, result in zip(inputs, results, strict=True):
        assert_same_bits(result, linear(input, weight))


@cases("first_import", ["parent", "child"])
def test_a_forked_child_does_not_hang(first_import):
    command = [sys.executable, "-c", FORKING_SCRIPT, first_import]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
