"""The picture of a benchmark. Importing this needs matplotlib."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from .measure import Comparison


def save(comparisons: dict[str, Comparison], title: str, path: Path) -> None:
    """A group of bars for each shape: their heights are TFLOP/s, and their labels multiples of the baseline."""
    names = list(dict.fromkeys(name for comparison in comparisons.values() for name in comparison.results))
    figure = Figure(figsize=(4 + len(comparisons) * (0.5 + 0.16 * len(names)), 4.5), layout="constrained")
    axes = figure.subplots()
    colors = colormaps["tab10" if len(names) <= 10 else "tab20"]
    width = 0.85 / len(names)
    for place, name in enumerate(names):
        results = {group: c.results[name] for group, c in enumerate(comparisons.values()) if name in c.results}
        centers = [group + (place - (len(names) - 1) / 2) * width for group in results]
        bars = axes.bar(centers, [r.tflops for r in results.values()], width, label=name, color=colors(place))
        axes.bar_label(bars, [f"{r.speedup:.2f}x" for r in results.values()], rotation=90, padding=3, fontsize=8)
    axes.set_xticks(range(len(comparisons)), [label.replace(",causal", "\ncausal") for label in comparisons])
    axes.set_ylabel("TFLOP/s, whole call")
    axes.set_title(title, parse_math=False)
    axes.margins(x=0.02, y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=150)
