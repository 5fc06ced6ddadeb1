"""Prints each operator's time, its ratio to the fastest peer, and its share of the ceiling."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path

import torch

from benchmarks import suites
from benchmarks.bench import Bench
from infini.ops import _core

SUITES = sorted(module.name for module in pkgutil.iter_modules(suites.__path__))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--only", default="", help="a pattern that 'operator case' must contain")
    parser.add_argument("--quick", action="store_true", help="no torch.compile and no ceilings")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = arguments.device
    machine = f"{_core.describe_device(device, 0)} ({_core.active_level(device, 0)})"
    if device == "cpu":
        machine += f", {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}")
    bench = Bench(device, arguments.quick, arguments.only)
    with torch.inference_mode():
        for name in arguments.suites or SUITES:
            importlib.import_module(f"benchmarks.suites.{name}").run(bench)
    if arguments.json:
        results = [dataclasses.asdict(result) for result in bench.results]
        report = {"machine": machine, "torch": torch.__version__, "results": results}
        arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
