"""One model's figures as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tallyrt.backends.system_info import describe_instruction_sets
from tallyrt_export.profiling.config import BASELINES

Report = dict[str, Any]


def _format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _format_ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def _format_title(report: Report) -> str:
    machine = report["machine"]
    processor = machine.get("gpu", machine["cpu"])
    return f"{report['model']}: {processor}, {machine['cores']} cores, {describe_instruction_sets(machine)}"


def _format_speedup(figures: Report, baseline: Report, is_interleaved: bool) -> str:
    """Return the ratio of the medians and, if the runs were interleaved, its range over the rounds."""
    text = f"{baseline['ms']['total']['p50'] / figures['ms']['total']['p50']:.1f}x"
    if not is_interleaved or len(figures["rounds_ms"]) < 3:
        return text
    ratios = [baseline_ms / ms for ms, baseline_ms in zip(figures["rounds_ms"], baseline["rounds_ms"], strict=True)]
    return f"{text} ({min(ratios):.1f} to {max(ratios):.1f})"


def _format_accuracy(target: Report) -> str:
    def format_metrics(key: str) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in target[key].items())

    text = format_metrics("with_eager")
    return f"{text}; with fp32: {format_metrics('with_fp32')}" if "with_fp32" in target else text


def _format_headline_table(report: Report, case_name: str, case: Report) -> str:
    targets = report["sides"]
    baselines = [label for label, target in targets.items() if target["name"] in BASELINES]
    rows = [
        [
            label,
            _format_ms(figures["ms"]["total"]["p50"]),
            *(
                "" if label in baselines else _format_speedup(figures, case[baseline], report["in_turns"])
                for baseline in baselines
            ),
            f"{figures['peak_memory_mb']:,.0f}",
            f"{targets[label]['open_s'] + figures['first_run_ms'] / 1000:.1f}",
            _format_accuracy(targets[label]),
        ]
        for label, figures in case.items()
    ]
    header = [case_name, "ms", *(f"Over {label}" for label in baselines), "Peak MB", "First result, s", "With eager"]
    return _format_table(header, rows)


def _format_case_table(report: Report) -> str:
    is_density, rows = "density" in report["arithmetic"]["billion_operations"], []
    for name, case in report["cases"].items():
        cells = (f"{_format_ms(figures['ms']['total']['p50'])} ({figures['count']:,.0f})" for figures in case.values())
        rows.append([name, *cells])
        if not is_density:
            rows.append(["  boxes only", *(_format_ms(figures["boxes_only_ms"]) for figures in case.values())])
    *_, last_case = report["cases"].values()
    rows.append(["Peak MB after all", *(f"{figures['peak_memory_mb']:,.0f}" for figures in last_case.values())])
    return _format_table(["ms (count)", *report["sides"]], rows)


def _format_utilization_table(report: Report, case: Report) -> str:
    arithmetic = report["arithmetic"]
    operations = arithmetic["billion_operations"]
    rows = (
        [label, *(f"{_format_ms(case[label]['ms'][stage]['p50'])} ms, {shares[stage]:.0%}" for stage in operations)]
        for label, shares in arithmetic["shares"].items()
    )
    peak_rates = ", ".join(f"{precision} {rate:,.0f}" for precision, rate in arithmetic["billions_a_second"].items())
    stage_titles = (f"{stage}, {billions:,.0f} GOP" for stage, billions in operations.items())
    return _format_table([f"Share of the product rate ({peak_rates} GOP/s)", *stage_titles], rows)


def format_markdown(report: Report) -> str:
    """Return a report of `benchmark_bundle` as a Markdown section."""
    headline_name, headline = next(iter(report["cases"].items()))
    parts = [
        f"## {_format_title(report)}\n",
        _format_headline_table(report, headline_name, headline),
        _format_case_table(report),
        _format_utilization_table(report, headline),
    ]
    if sam_times := report.get("segment_anything"):
        rows = [
            [task, _format_ms(times["ms"]), _format_ms(times["their_ms"]), f"{times['their_ms'] / times['ms']:.0f}x"]
            for task, times in sam_times.items()
        ]
        parts.append(_format_table(["ms", "tallyrt", "segment-anything ViT-B", "Ratio"], rows))
    if prompt_times := report.get("second_prompt"):
        rows = [
            [task, *map(_format_ms, times.values()), f"{times['second_ms'] / times['first_ms']:.0%}"]
            for task, times in prompt_times.items()
        ]
        parts.append(_format_table(["coins.png, ms", "First prompt", "Second", "Share"], rows))
    if cold_starts := report.get("starts"):
        header = ["The first `tallyrt count`, s", "Later ones", "`tallyrt --help`"]
        parts.append(_format_table(header, [[f"{seconds:.2f}" for seconds in cold_starts.values()]]))
    return "\n".join(parts)
