"""Draws the speed-ups in a results file: python -m benchmarks.chart RESULTS.json -o chart.png"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Result, comparisons, load

COLOURS = {"forward": "#2a6fb0", "training": "#d9822b"}


def draw(machine: dict[str, str], results: dict[str, Result], groups: list[str]) -> Figure:
    """One bar for each setting, against its fastest rival, with CUDA graphs where it has them."""
    chosen = {}
    for each in sorted(comparisons(results), key=lambda each: each.ours.graph):
        if each.result.group in groups and each.over_best_rival:
            chosen[id(each.result)] = each
    if not chosen:
        raise SystemExit(f"the results hold no comparison in the groups {groups}")
    bars = list(chosen.values())

    figure = Figure(figsize=(8, 1.3 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for mode, colour in COLOURS.items():
        ratios = {i: bar.over_best_rival for i, bar in enumerate(bars) if bar.result.mode == mode}
        if ratios:
            drawn = axes.barh(list(ratios), list(ratios.values()), color=colour, label=mode)
            axes.bar_label(drawn, fmt="%.2fx", padding=3, fontsize=8)
    labels = [f"{bar.result.case}  {bar.result.shape}".replace("_", " ") for bar in bars]
    if len({bar.result.layout for bar in bars}) > 1:
        labels = [f"{label}  {bar.result.layout}" for label, bar in zip(labels, bars, strict=True)]
    any_stock = any(bar.stock for bar in bars)
    marks = [" (against plain)" * (any_stock and not bar.stock) for bar in bars]
    labels = [label + mark for label, mark in zip(labels, marks, strict=True)]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    rival = "the fastest stock" if any_stock else "plain"
    axes.set_xlabel(f"Times as fast as {rival} PyTorch")
    version = f", PyTorch {machine['torch']}" if "torch" in machine else ""
    axes.set_title(machine["device"] + version, fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--output", "-o", type=Path, required=True)
    groups = ["operator", "module", "model", "accelerated"]
    parser.add_argument("--groups", nargs="+", choices=groups, default=["model"])
    arguments = parser.parse_args()
    draw(*load(arguments.results), arguments.groups).savefig(arguments.output, dpi=130)


if __name__ == "__main__":
    main()
