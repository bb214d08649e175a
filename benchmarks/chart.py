"""Draw the benchmarks' results: what whole models gain, and each case against its fastest peer."""

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"channels first": "#0072b2", "channels last, or (N, C)": "#e69f00"}
SIDES = {
    "enable": ("BNORM_ENABLE=1", "#009e73"),
    "fuse": ("fuse(model)", "#0072b2"),
    "recompute": ("fuse(model, recompute=True)", "#e69f00"),
}


def operator(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    groups = results["groups"]
    figure = Figure(figsize=(8.5, 1.5 + 0.45 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, group in enumerate(groups):
        for (layout, colour), shift in zip(COLOURS.items(), (-0.14, 0.14), strict=True):
            speeds = [
                case["speedup"]
                for case in group["cases"]
                if ("NCHW" in case["case"]) == (shift < 0)
            ]
            axes.scatter(
                speeds,
                [row + shift] * len(speeds),
                24,
                colour,
                alpha=0.8,
                label=None if row else layout,
            )
        axes.scatter(
            group["mean"], row, 260, "black", marker="|", label=None if row else "geometric mean"
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.75, 1, 1.5, 2, 3, 4, 6], [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), [group["title"] for group in groups])
    axes.invert_yaxis()
    axes.set_xlabel(
        f"bnorm's speed against the fastest peer, {results['machine']['threads']} threads"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(target, dpi=110)
    print(f"Wrote {target}")


def models(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    names = list(results["memory"])
    figure = Figure(figsize=(8.5, 3.6), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for (side, (label, colour)), shift in zip(SIDES.items(), (-0.28, 0, 0.28), strict=True):
        rows = [row + shift for row in range(len(names))]
        gains = [
            statistics.geometric_mean(
                results["speed"][f"{name} {layout}"]["warm"]["speedup"][side]
                for layout in ("NCHW", "NHWC")
            )
            for name in names
        ]
        shares = [each[side] / each["stock"] for each in results["memory"].values()]
        bars = speed.barh(rows, gains, 0.26, color=colour, label=label)
        speed.bar_label(bars, fmt="{:.2f}x", padding=4, bbox={"color": "white", "pad": 0})
        memory.bar_label(memory.barh(rows, shares, 0.26, color=colour), fmt=" {:.0%}")
    speed.set_yticks(range(len(names)), names)
    speed.invert_yaxis()
    for axes, title in (speed, "Speed of a training step"), (memory, "Its peak memory"):
        axes.axvline(1, color="grey", linewidth=1, zorder=0)
        axes.set_xticks([1], ["stock PyTorch"])
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(target, dpi=110)
    print(f"Wrote {target}")


if __name__ == "__main__":
    operator("build/operator.json", "build/operator.png")
    models("build/models.json", "build/models.png")
