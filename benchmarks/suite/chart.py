"""A bar chart of each model's headline case."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from tallyrt.backends.system_info import describe_instruction_sets
from tallyrt_export.profiling.config import BASELINES

from .table import Report

BACKEND_COLOR, BASELINE_COLOR = "#1f6fb2", "#999999"


def draw_chart(reports: list[Report], path: Path) -> None:
    """Save an image with a panel for each report, and in it a bar for each target's median time."""
    figure = Figure((8, 2.1 * len(reports)), layout="constrained")
    for report, (axes,) in zip(reports, figure.subplots(len(reports), squeeze=False), strict=True):
        name, case = next(iter(report["cases"].items()))
        times = [figures["ms"]["total"]["p50"] for figures in case.values()]
        colors = [BASELINE_COLOR if report["sides"][label]["name"] in BASELINES else BACKEND_COLOR for label in case]
        labels = [
            f"{ms:,.0f} ms" + (f", {ms / times[0]:.1f}x as long" if index else "") for index, ms in enumerate(times)
        ]
        axes.bar_label(axes.barh(list(case), times, color=colors), labels, padding=4)
        axes.set(xticks=[], xlim=(0, 1.4 * max(times)))
        axes.set_title(
            f"{report['model']}: {name}; {describe_instruction_sets(report['machine'])}", loc="left", fontsize=11
        )
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
