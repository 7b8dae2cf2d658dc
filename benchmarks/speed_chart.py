"""Draws the ratios of the speed table in a Markdown file, each against its goal."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

ROW = re.compile(
    r"\| (?P<job>[^|]+) \|(?:[^|]+\|){3} (?P<peer>[^|]+) "
    r"\| (?P<ratio>[\d.]+)(?P<short> \(short\))? \| (?P<goal>[\d.]+) \|"
)


def draw(lines, path):
    rows = [row for line in lines if (row := ROW.fullmatch(line))]
    figure = Figure(figsize=(9, 0.9 + 0.21 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    colors = ["#d9822b" if row["short"] else "#3572a5" for row in rows]
    axes.barh(places, [float(row["ratio"]) for row in rows], color=colors)
    for place, row in enumerate(rows):
        end = max(float(row["ratio"]), float(row["goal"]), 1)
        axes.text(end, place, f"  {row['ratio']}", fontsize=7, va="center_baseline")
    axes.plot([float(row["goal"]) for row in rows], places, "k|", markersize=10, label="goal")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_yticks(places, [f"{row['job']} / {row['peer']}" for row in rows], fontsize=7)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("times as fast as the peer (orange: short of the goal)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    draw(options.page.read_text().splitlines(), options.chart)
