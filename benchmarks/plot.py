"""Draws each case: our speed, the peers' and the ceiling, relative to the best peer."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from benchmarks.bench import OURS, Result

_FASTER, _SLOWER, _PEER, _CEILING = "#2a7ab9", "#e08a3c", "#444444", "#b22222"
_MARKERS = "osD^vPX<>"
# Marks beyond these are left out; a bar's label gives its true length.
_LOWEST, _HIGHEST = 0.25, 32


def _duration(microseconds: float) -> str:
    if microseconds >= 999.5e3:
        return f"{microseconds / 1e6:.3g} s"
    return f"{microseconds / 1e3:.3g} ms" if microseconds >= 999.5 else f"{microseconds:.3g} µs"


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    """Writes a picture in the format that `path` ends in. Cases with no peer are left out."""
    results = [result for result in results if len(result.microseconds) > 1]
    if not results:
        raise SystemExit("there is nothing to plot: no case has a peer")
    figure = Figure(figsize=(10, 1.9 + 0.27 * len(results)), dpi=110, layout="constrained")
    axes = figure.subplots()
    peers: dict[str, list[tuple[float, int]]] = {}
    ceilings, speeds = [], []
    for row, result in enumerate(results):
        others = {name: time for name, time in result.microseconds.items() if name != OURS}
        best = min(others.values())
        speeds.append(best / result.microseconds[OURS])
        for name, time in others.items():
            peers.setdefault(name, []).append((best / time, row))
        if result.ceiling and result.bytes_moved and not result.flops:
            ceilings.append((best / (result.bytes_moved / result.ceiling * 1e6), row))

    rows = range(len(results))
    colors = [_FASTER if speed >= 1 else _SLOWER for speed in speeds]
    axes.barh(rows, [speed - 1 for speed in speeds], 0.62, left=1, color=colors)
    axes.plot([], [], color=_FASTER, linewidth=8, solid_capstyle="butt", label="infiniops")
    for (name, points), marker in zip(peers.items(), itertools.cycle(_MARKERS)):
        style = {"color": _PEER, "markerfacecolor": "white", "markersize": 5, "label": name}
        axes.plot(*zip(*points, strict=True), marker, **style)  # type: ignore[arg-type]
    if ceilings:
        x, y = zip(*ceilings, strict=True)
        axes.plot(
            x, y, "|", color=_CEILING, markersize=13, markeredgewidth=2, label="memory ceiling"
        )

    marks = [*speeds, *(x for points in [*peers.values(), ceilings] for x, _ in points)]
    axes.set_xscale("log")
    axes.set_xlim(max(min(marks) / 1.15, _LOWEST), min(max(*speeds, 1.5) * 1.3, _HIGHEST))
    axes.xaxis.set_major_locator(FixedLocator([0.25, 0.5, 1, 1.5, 2, 4, 8, 16, 32]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}")
    )
    axes.set_xlabel("speed relative to the fastest peer (further right is faster)")
    axes.axvline(1, color=_PEER, linewidth=0.8, zorder=1)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_yticks(rows, [f"{result.operator}  {result.case}" for result in results], fontsize=8.5)
    figures = [
        f"{speed:.2f}\N{MULTIPLICATION SIGN}  {_duration(result.microseconds[OURS])}"
        for speed, result in zip(speeds, results, strict=True)
    ]
    axes.secondary_yaxis("right").set_yticks(rows, figures, fontsize=8.5)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=min(len(peers) + 2, 6), frameon=False)
    figure.savefig(path)
