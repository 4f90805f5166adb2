"""Draws the time to the first token, with one panel for each workload."""

import math
from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .figures import first_token_ms
from .model import MODEL
from .results import Results, SideResult
from .sides import SIDES, KVPlug, KVPlugFlagOnly, KVPlugSegments, Side
from .workloads import WORKLOADS, CpuTime, Documents

_COLUMNS = 2
_COLOURS = {KVPlug.name: "#1769aa", KVPlugFlagOnly.name: "#4a90c8", KVPlugSegments.name: "#7fb8e6"}
_RIVAL_COLOUR, _PLAIN_COLOUR = "#e39b3b", "#b0b0b0"


def plot(results: Results, path: Path) -> bool:
    """False if there is nothing to draw."""
    panels = {
        name: sides
        for name, sides in results.workloads.items()
        if name != CpuTime.name and any(side.rounds for side in sides.values())
    }
    if not panels:
        return False
    version = next(side.version for sides in panels.values() for side in sides.values() if side.version)
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(10, 0.8 + 1.65 * rows), layout="constrained")
    for number, (name, sides) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, number)
        axes.set_title(WORKLOADS[name].title, loc="left", fontsize=11, fontweight="bold")
        _draw_panel(axes, sides)
    figure.suptitle("Time to the first token in vLLM (shorter is better)", fontsize=13)
    note = f"vLLM {version} and {MODEL.partition('/')[2]} on {results.machine}. "
    note += "A bar is the median of the rounds, and a line their range. Each panel has its own scale."
    segments = panels.get(Documents.name, {}).get(KVPlugSegments.name)
    if segments and segments.rounds:
        note += f"\n* Segments are approximate, and ran in vLLM {segments.version}. All other sides reuse exact KV."
    figure.supxlabel(note, fontsize=8)
    figure.savefig(path, dpi=110)
    return True


def _draw_panel(axes: Axes, sides: dict[str, SideResult]) -> None:
    times = {name: first_token_ms(side) for name, side in sides.items()}
    # Computing a whole prompt can take a hundred times as long as a hit, which would hide the connectors' differences.
    longest = max(max(each) for each in times.values() if each)
    longest_hit = max((median(each) for name, each in times.items() if each and name != Side.name), default=longest)
    end = min(longest, 2 * longest_hit)
    labels = []
    for row, (name, each) in enumerate(times.items()):
        side = SIDES[name]
        labels.append(side.label + "*" * (side is KVPlugSegments and bool(each)))
        if not each:
            axes.text(0, row, " did not run", va="center", fontsize=9)
            continue
        middle, top = median(each), min(max(each), end)
        colour = _COLOURS.get(name, _RIVAL_COLOUR if side.is_rival else _PLAIN_COLOUR)
        axes.barh(row, min(middle, end), height=0.72, color=colour)
        if middle > end:
            axes.plot([0.93 * end, 0.95 * end], [row + 0.4, row - 0.4], color="white", linewidth=4)  # a cut bar
        else:
            axes.plot([min(each), top], [row, row], color="black", linewidth=0.8)
        axes.text(top, row, f"  {middle:,.0f} ms", va="center", fontsize=9)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlim=(0, 1.28 * end), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
