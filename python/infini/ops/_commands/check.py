"""Run the operators on a device against their references, and print a report.

It needs the vendor's build of PyTorch, for memory on the device. If you have
hardware on which docs/platforms.md says that nothing has run, please send us
the output.
"""

import argparse
import collections
import importlib
import importlib.util
import itertools
import platform

from infini import ops
from infini.ops import _core, _devices
from infini.ops._commands import CommandError, info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="such as cuda:1, npu or cpu (default: the accelerator of this build)"
    )


def _torch_device(requested: str | None) -> str:
    """PyTorch's name for the device, once the package that provides it is imported."""
    try:
        name, index = _devices.parse(requested or _core.built_platforms()[-1])
        if (index or 0) >= _core.device_count(name):
            raise CommandError(f"this build or this machine has no device {requested or name}")
    except ops.Error as error:
        raise CommandError(error) from error
    name = _devices.torch_name(name)
    for package in ["torch"] + [f"torch_{name}"] * (name not in ("cpu", "cuda")):
        if importlib.util.find_spec(package) is None:
            raise CommandError(f"check needs the package {package}, for memory on the device")
        importlib.import_module(package)
    if not getattr(importlib.import_module("torch"), name).is_available():
        raise CommandError(f"the installed torch cannot use {name}")
    return name if name == "cpu" else f"{name}:{index or 0}"


def run(arguments: argparse.Namespace) -> int:
    name = _torch_device(arguments.device)
    if 0 not in ops.Add.active_implementation_indices("cpu"):
        raise CommandError("check compares with the CPU's kernels, and this build has none")
    import torch

    from infini.ops import _check

    info.run(arguments)
    print(f"{'host':10} {platform.platform()}, Python {platform.python_version()}")
    print(f"{'checking':10} {name} with torch {torch.__version__}\n")
    device = _check.TorchDevice(name)
    streams = () if name == "cpu" else _check.check_streams(device)
    counts: collections.Counter[str] = collections.Counter()
    for outcome in itertools.chain(_check.compare_operators(device), streams):
        counts[outcome.status] += 1
        slot = "" if outcome.slot is None else f"slot {outcome.slot}"
        line = (
            f"{outcome.operator:33} {outcome.dtype:9} {slot:8} {outcome.status:9} {outcome.detail}"
        )
        print(line.rstrip(), flush=True)  # Line by line, so that a crash shows where it was.
    print("\n" + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    return 1 if counts["FAILED"] or not counts["ok"] else 0
