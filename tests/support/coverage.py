"""`--every-kernel`: fails a run in which a kernel or an operator that could have run never did.

A kernel that declines every call passes all tests, since a slower one takes its place. Only calls
through `Target.run` count, and only in tests that pass.
"""

import pytest

from infini.ops import _core

# Registered for every platform, but built on an ATen kernel that the CPU lacks.
_CANNOT_RUN = {("cpu", "slot8/AtenFlashAttention")}

_run_by_this_test = set()


def note(device, operator, kernels):
    """`kernels` ran for `operator`. `device` is as in `expected_on`."""
    if kernels:
        name = getattr(operator, "__name__", "")
        _run_by_this_test.update((device, each) for each in (name, *kernels))


def runnable_kernels(platform, levels, has_other_slots):
    """Named as `Target.run` names them."""
    if has_other_slots:
        _core.load_torch_backend()
    for operator, name, kernel_platform, slot, level, _ in _core.kernels():
        if kernel_platform != platform:
            continue
        if slot == 0 and level in levels:
            yield f"{level}/{name}"
        elif slot != 0 and has_other_slots and slot in _core.active_slots(operator, platform):
            yield f"slot{slot}/{name}"


def expected_on(device, platform, levels, has_other_slots):
    """`(device, name)` for each kernel and operator that the tests must run.

    `device` is "cpu", "cuda" or "emulator", and `platform` has its kernels in the registry.
    """
    names = [*runnable_kernels(platform, levels, has_other_slots), *_core.operators()]
    return {(device, name) for name in names} - _CANNOT_RUN


class Recorder:
    """In the process that runs a test: attaches what ran to the test's report."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        report = yield
        if call.when == "call" and report.passed:
            report.what_ran = sorted(_run_by_this_test)
        _run_by_this_test.clear()
        return report


class Judge:
    """In the process that gathers the reports: crosses off what ran."""

    def __init__(self, expected):
        self._total, self._missing = len(expected), set(expected)

    def pytest_runtest_logreport(self, report):
        self._missing -= set(map(tuple, getattr(report, "what_ran", ())))

    def pytest_sessionfinish(self, session):
        if self._missing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        ran = self._total - len(self._missing)
        terminalreporter.section(f"{ran} of {self._total} kernels and operators ran")
        for device, name in sorted(self._missing):
            terminalreporter.line(f"NEVER RAN on {device}: {name}", red=True)
