"""Prints each operator's time, its ratio to the fastest peer, and its share of the ceiling."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import re
from pathlib import Path

import torch

from benchmarks import suites
from benchmarks.bench import Bench, Result
from infini.ops import _core

_PREFIX = f"{suites.__name__}."
SUITES = sorted(
    module.name.removeprefix(_PREFIX)
    for module in pkgutil.walk_packages(suites.__path__, _PREFIX)
    if not module.ispkg and "._" not in module.name
)
_OTHER_NAMES = {
    "decode_attention": "attention.decode",
    "norms": "norm",
    "positions": "cache",
    "prefill_attention": "attention.prefill",
    "products": "product.dense",
}


def suites_named(name: str) -> list[str]:
    """One suite, or all of a family."""
    name = _OTHER_NAMES.get(name, name)
    return [suite for suite in SUITES if name in (suite, suite.partition(".")[0])]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}, or a family (default: all)"
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--only", default="", help="a pattern that 'operator case' must contain")
    parser.add_argument("--quick", action="store_true", help="no torch.compile and no ceilings")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument(
        "--plot", type=Path, nargs="?", const=Path("benchmarks.png"), help="also draw the results"
    )
    parser.add_argument(
        "--load", type=Path, nargs="+", help="draw these JSON files; measure nothing"
    )
    arguments = parser.parse_args()
    if arguments.load and not arguments.plot:
        parser.error("--load needs --plot")
    for name in arguments.suites:
        if not suites_named(name):
            parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return arguments


def plot(results: list[Result], machine: str, arguments: argparse.Namespace) -> None:
    from benchmarks.plot import draw

    chosen = [r for r in results if re.search(arguments.only, f"{r.operator} {r.case}")]
    draw(chosen, machine, arguments.plot)
    print(f"wrote {arguments.plot}")


def main() -> None:
    arguments = parse_arguments()
    if arguments.load:
        reports = [json.loads(path.read_text()) for path in arguments.load]
        loaded = [Result(**result) for report in reports for result in report["results"]]
        plot(loaded, "; ".join(dict.fromkeys(report["machine"] for report in reports)), arguments)
        return
    device = arguments.device
    machine = f"{_core.describe_device(device, 0)} ({_core.active_level(device, 0)})"
    if device == "cpu":
        machine += f", {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}")
    bench = Bench(device, arguments.quick, arguments.only)
    with torch.inference_mode():
        for name in arguments.suites or SUITES:
            for suite in suites_named(name):
                importlib.import_module(_PREFIX + suite).run(bench)
    if arguments.json:
        results = [dataclasses.asdict(result) for result in bench.results]
        report = {"machine": machine, "torch": torch.__version__, "results": results}
        arguments.json.write_text(json.dumps(report, indent=1))
    if arguments.plot:
        plot(bench.results, machine, arguments)


if __name__ == "__main__":
    main()
