"""The calling conventions that every operator shares."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from infini import ops
from infini.ops import _core, _declarations
from tests.support import assert_close, cases

NORMALIZED = [[3 / 13.5**0.5, 4 / 13.5**0.5]]  # Of [3, 4], with an eps of 1.


def run_python(code, **environment):
    command = [sys.executable, "-c", f"import numpy as np, sys\nfrom infini import ops\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def tensors(device):
    return [torch.tensor(x, device=device) for x in ([[3.0, 4.0]], [1.0, 1.0], [[0.0, 0.0]])]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, out: ops.rms_norm(x, w, 1, out),
        lambda x, w, out: ops.rms_norm(x, w, np.float32(1), out),
        lambda x, w, out: ops.rms_norm(x, w, out, eps=1.0),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, out=out),
        lambda x, w, out: ops.rms_norm(out=out, eps=1.0, weight=w, input=x),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, out, stream=0, implementation_index=0),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, out, stream=None, implementation_index=None),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, out, workspace=None),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, out, workspace=x.new_empty(0)),
        lambda x, w, out: ops.rms_norm(x, w, 1.0, workspace=x.new_empty(8, 8), out=out),
    ],
)
def test_ways_to_pass_arguments(tensors, call):
    assert call(*tensors) is None
    assert_close(tensors[2], NORMALIZED)


def test_an_optional_parameter_may_be_left_out_beside_keywords(tensors):
    x, _, residual = tensors
    ops.fused_add_rms_norm(x, residual, epsilon=1.0)
    assert_close(x, NORMALIZED)


@cases(
    "call, pattern",
    [
        (lambda x, w, out: ops.rms_norm(x, w), "missing argument out"),
        (lambda x, w, out: ops.rms_norm(x, w, 1.0, 0, out, out), "at most 5 arguments, got 6"),
        (lambda x, w, out: ops.rms_norm({}, w, out), "input must be Tensor, got the dict {}"),
        (lambda x, w, out: ops.rms_norm(None, w, out), "input must be Tensor, got None"),
        (lambda x, w, out: ops.rms_norm(x, w, 1j, out), "eps must be float, got"),
        (lambda x, w, out: ops.rms_norm(x, w, 2**64, out), "eps .* beyond 64 bits"),
        (lambda x, w, out: ops.rms_norm(x, w, out, epsilon=1), "no parameter 'epsilon'"),
        (lambda x, w, out: ops.rms_norm(x, w, out, input=x), "input is given twice"),
        (lambda x, w, out: ops.rms_norm(x, w, out, stream="fast"), "stream must be .*'fast'"),
        (lambda x, w, out: ops.rms_norm(*[x] * 100), "too many arguments: got 100"),
    ],
)
def test_calls_that_fit_no_signature(tensors, call, pattern):
    with pytest.raises(TypeError, match=pattern):
        call(*tensors)
    assert not tensors[2].any()


@cases(
    "make, pattern",
    [
        (lambda x, out: 4096, "must be None or a tensor, got 4096"),
        (lambda x, out: [x.clone()], "must be None or a tensor"),
        (lambda x, out: x.new_empty(8)[::2], r"must be contiguous, .* \[4\] with strides \[2\]"),
        (lambda x, out: x[0, 1:], r"\[1\] must not overlap input \[1, 2\]"),
        (lambda x, out: out, r"\[1, 2\] must not overlap out"),
        (lambda x, out: torch._neg_view(x.clone()), "cannot be used: .*resolve_neg"),
        (lambda x, out: bytes(8), "must be (writable|on nvidia:0)"),
    ],
)
@cases("operator", [ops.rms_norm, ops.RmsNorm])
def test_a_workspace_is_checked_like_an_output(tensors, operator, make, pattern):
    x, w, out = tensors
    with pytest.raises(ops.ArgumentError, match=f"rms_norm: workspace {pattern}"):
        operator(x, w, out, workspace=make(x, out))
    assert not out.any()


def test_a_named_slot_is_that_one_or_an_error(tensors):
    with pytest.raises(ops.UnsupportedError, match=r"rms_norm: .* slot 3"):
        ops.rms_norm(*tensors, implementation_index=3)
    with pytest.raises(ValueError, match="implementation_index must not be negative, got -1"):
        ops.rms_norm(*tensors, implementation_index=-1)
    assert not tensors[2].any()


def test_an_object_checks_when_made_and_runs_when_called(tensors):
    x, w, out = tensors
    op = ops.RmsNorm(x, w, 1.0, out)
    assert not out.any()
    fresh = torch.zeros_like(out)
    op(x.clone(), w, 1.0, fresh)
    assert_close(fresh, NORMALIZED)
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.RmsNorm(x, w[:1], out)


def test_every_native_operator_is_active(device):
    for name in _declarations.native():
        operator = getattr(ops, _declarations.class_name(name))
        assert operator.active_implementation_indices(device)[:1] == [0], name
        assert operator.active_implementation_indices("ascend") == []
        operator.clear_cache()
    with pytest.raises(ValueError, match="got 'abacus'"):
        ops.Add.active_implementation_indices("abacus")


def test_every_listed_name_resolves():
    assert {"rms_norm", "RmsNorm", "check_errors"} <= set(dir(ops))
    for name in dir(ops):
        getattr(ops, name)
    assert not hasattr(ops, "no_such_operator")


def test_docstrings_come_from_the_declarations():
    assert "rms_norm(input: Tensor, weight: Tensor?, eps: float = 1e-6" in ops.rms_norm.__doc__
    assert "sqrt(mean(input^2) + eps)" in ops.RmsNorm.__doc__
    assert all(declaration.comment for declaration in _declarations.native().values())


def test_a_deprecated_operator_warns_once():
    x, out, total = np.ones(2, np.float32), np.empty(2, np.float32), np.empty(2, np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            ops.add_rms_norm(x, x, x, out, total)
    assert [(w.category, w.filename) for w in caught] == [(DeprecationWarning, __file__)]


def test_the_process_exits_while_daemon_threads_call(device):
    result = run_python(
        f"""
import threading, time, torch
small, large = (torch.ones(size, device="{device}") for size in (4, 1 << 18))
def repeat(call, *arguments):
    while True:
        call(*arguments)
for call in [
    (ops.check_errors, "{device}"),
    (ops.Add.clear_cache,),
    (ops.relu, small, small),
    (ops.relu, large, large),
    (ops.cat, [large], 0, large.clone()),
]:
    call[0](*call[1:])
    threading.Thread(target=repeat, args=call, daemon=True).start()
time.sleep(0.2)
"""
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_import_loads_neither_torch_nor_a_driver():
    result = run_python(
        "ops.add(*[np.ones(2)] * 3)\n"
        "print('torch' in sys.modules, 'libcuda.so' in open('/proc/self/maps').read())"
    )
    assert result.stdout == "False False\n", result.stderr


@pytest.mark.parametrize("level", _core.levels("cpu", 0)[:2])
def test_tracing_shows_the_forced_level(level):
    result = run_python(
        "x = np.ones((3, 2), np.float32)\nops.rms_norm(x, x[0].copy(), x)",
        INFINI_OPS_TRACE_CALLS="1",
        INFINI_OPS_CPU_ISA=level,
    )
    assert result.stderr.startswith("infini.ops: rms_norm(input=float32 [3, 2], weight=")
    assert f"on cpu -> {level}/" in result.stderr


def test_an_unknown_level_is_refused():
    result = run_python("ops.add(*[np.ones(2)] * 3)", INFINI_OPS_CPU_ISA="avx9000")
    assert "INFINI_OPS_CPU_ISA must be a level that cpu has (baseline" in result.stderr
