"""Show the devices, their instruction levels and the back ends of this build."""

import argparse
from pathlib import Path

from infini import ops
from infini.ops import _core, _declarations, _torch_backend
from infini.ops._commands import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _device_rows(platform: str) -> list[tuple[str, str]]:
    rows = []
    for index in range(_core.device_count(platform)):
        level, levels = _core.active_level(platform, index), _core.levels(platform, index)
        name = platform if platform == "cpu" else f"{platform}:{index}"
        description = _core.describe_device(platform, index)
        rows.append((name, f"{description}; level {level} (of {', '.join(levels)})"))
    return rows or [(platform, "built, but this machine has no such device or no driver")]


def _torch_rows() -> list[tuple[str, str]]:
    if problem := _core.load_torch_backend():
        return [("torch", problem)]
    count = len(_torch_backend.declarations())
    state = f"{count} operators through torch {_torch_backend.built_for()}"
    missing = ", ".join(_torch_backend.missing_names())
    return [("torch", f"{state}, which lacks {missing}" if missing else state)]


def run(arguments: argparse.Namespace) -> int:
    rows = [("infiniops", f"{ops.__version__} in {Path(_core.__file__).parent}")]
    try:
        for platform in _core.built_platforms():
            rows += _device_rows(platform)
    except ops.Error as error:
        raise CommandError(error) from error
    rows += _core.optional_libraries()
    rows.append(("native", f"{len(_declarations.native())} operators"))
    rows += _torch_rows()
    for name, text in rows:
        print(f"{name:10} {text}")
    return 0
