"""The picture of a benchmark. Importing this needs matplotlib."""

from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from .measure import Comparison

_BASELINE_COLOR = "#b8bcc2"
_NO_DATE = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def save(comparisons: dict[str, Comparison], title: str, path: Path) -> None:
    """A group of bars for each shape: their heights are TFLOP/s, and their labels multiples of the baseline."""
    # An SVG's text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch_attn_ops"}):
        figure = _draw(comparisons, title)
        figure.savefig(path, dpi=100, facecolor="white", metadata=_NO_DATE.get(path.suffix.lower()))


def _draw(comparisons: dict[str, Comparison], title: str) -> Figure:
    names = list(dict.fromkeys(name for comparison in comparisons.values() for name in comparison.results))
    baselines = {comparison.baseline for comparison in comparisons.values() if comparison.results}
    labels = [label.replace(",causal", "\ncausal") for label in comparisons]
    letters = max(len(line) for label in labels for line in label.splitlines())
    inches = max(6.5, 1 + len(labels) * max(0.2 + 0.17 * len(names), 0.1 * letters))
    figure = Figure(figsize=(inches, 4), layout="constrained")
    axes = figure.subplots()
    colors = colormaps["tab10" if len(names) <= 10 else "tab20"]
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        results = {group: c.results[name] for group, c in enumerate(comparisons.values()) if name in c.results}
        centers = [group + (place - (len(names) - 1) / 2) * width for group in results]
        is_baseline = baselines == {name}
        color = _BASELINE_COLOR if is_baseline else colors([n for n in names if baselines != {n}].index(name))
        bars = axes.bar(centers, [r.tflops for r in results.values()], width, label=name, color=color)
        if not is_baseline:
            axes.bar_label(bars, [f"{r.speedup:.2f}x" for r in results.values()], rotation=90, padding=3, fontsize=9)
    axes.set_xticks(range(len(labels)), labels)
    axes.set_ylabel("TFLOP/s, whole call")
    axes.set_title(title, parse_math=False)
    axes.margins(x=0.02, y=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(names), 4), frameon=False)
    return figure
