"""Runs each test that takes `target` on every device, level and slot."""

import os
import zlib

import pytest
import torch

from infini import ops
from infini.ops import _core
from tests.support import coverage, emulator
from tests.support.target import Target

# For pytest-xdist's workers. With two threads each, kernels still split their work, and a thread
# that sleeps while it waits leaves its core to another worker. All must collect in one order.
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "PYTHONHASHSEED": "0"}


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="cpu or cuda (default: all present)")
    parser.addoption("--level", action="append", help="such as avx2 or sm90 (default: all present)")
    parser.addoption("--emulator", help="its libraries' folder: test in the SIMT emulator alone")
    parser.addoption("--workspace", action="store_true", help="lend each GPU call a workspace")
    parser.addoption("--grid-limit", type=int, help="make GPU kernels loop past this many blocks")
    parser.addoption("--shard", default="1/1", help="I/N: run the I-th of N shares of the tests")
    parser.addoption("--every-kernel", action="store_true", help="fail if a kernel never ran")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        os.environ.update(WORKER_ENVIRONMENT | dict(os.environ))
    if config.getoption("every_kernel"):
        config.pluginmanager.register(coverage.Recorder())
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(coverage.Judge(_expected_to_run(config)))


def _devices(config):
    return config.getoption("device") or ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def _has_torch_backend(device):
    return 1 in ops.Add.active_implementation_indices(device)


def _levels(config, device):
    wanted = config.getoption("level")
    return [level for level in _core.levels(device, 0) if not wanted or level in wanted]


def _expected_to_run(config):
    if folder := config.getoption("emulator"):
        emulator.load(folder, emulator.ONE_WIDTH)
        platform = emulator.PLATFORMS[emulator.ONE_WIDTH]
        return coverage.expected_on("emulator", platform, ["portable"], has_other_slots=False)
    expected = set()
    for device in _devices(config):
        platform = "cpu" if device == "cpu" else _core.built_platforms()[-1]
        has_other_slots = not config.getoption("level")
        expected |= coverage.expected_on(device, platform, _levels(config, device), has_other_slots)
    return expected


def _targets(config, slots):
    """`(device, level, slot)`: the native slot at each level, and `slots` at the highest."""
    for device in _devices(config):
        levels = _levels(config, device)
        yield from ((device, level, 0) for level in levels)
        if slots and not config.getoption("level") and _has_torch_backend(device):
            yield from ((device, levels[-1], slot) for slot in slots)


def pytest_generate_tests(metafunc):
    if "warp_size" in metafunc.fixturenames:
        metafunc.parametrize("warp_size", emulator.PLATFORMS, ids="warp{}".format)
    elif "target" in metafunc.fixturenames and metafunc.config.getoption("emulator"):
        metafunc.parametrize("target", emulator.PLATFORMS, ids="warp{}".format, indirect=True)
    elif "target" in metafunc.fixturenames:
        slots = [slot for mark in metafunc.definition.iter_markers("slots") for slot in mark.args]
        targets = list(_targets(metafunc.config, slots))
        if metafunc.definition.get_closest_marker("cuda"):
            targets = [target for target in targets if target[0] == "cuda"]
        ids = [f"{device}-{f'slot{slot}' if slot else level}" for device, level, slot in targets]
        metafunc.parametrize("target", targets, ids=ids, indirect=True)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", _devices(metafunc.config), indirect=True)


def _can_run(config, item):
    if config.getoption("emulator"):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        width = parameters.get("target") or parameters.get("warp_size")
        widths = (
            [emulator.ONE_WIDTH] if item.get_closest_marker("one_width") else emulator.PLATFORMS
        )
        return width in widths and not item.get_closest_marker("cuda")
    if item.get_closest_marker("cuda"):
        return "cuda" in _devices(config)
    return "warp_size" not in item.fixturenames


def _is_in_shard(config, item):
    shard, shards = map(int, config.getoption("shard").split("/"))
    return zlib.crc32(item.nodeid.encode()) % shards == shard - 1


def pytest_collection_modifyitems(config, items):
    kept = {item for item in items if _can_run(config, item) and _is_in_shard(config, item)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def target(request):
    if folder := request.config.getoption("emulator"):
        emulator.load(folder, request.param)
        if request.param == emulator.WIDTH_WITH_SMALL_GRIDS:
            _core.set_grid_limit(3)
        yield emulator.EmulatedTarget(request.param)
        return
    device, level, slot = request.param
    _core.force_level(device, level)
    yield Target(device, level, slot, device == "cuda" and request.config.getoption("workspace"))
    _core.force_level(device, None)


@pytest.fixture
def device(request):
    """`"cpu"` or `"cuda"`, for a test that one level is enough for."""
    return request.param


@pytest.fixture(autouse=True)
def _limits_grids(request):
    usual = _core.grid_limit()
    _core.set_grid_limit(request.config.getoption("grid_limit") or usual)
    yield
    _core.set_grid_limit(usual)


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_the_gpu_to_other_processes():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
