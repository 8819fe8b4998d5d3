"""python -m benchmarks.suite BUNDLE... [--out DIR] [--quick] [--without-bf16]

Each model's figures go to DIR/MODEL.json. The table and the chart show all that DIR holds.
"""

from __future__ import annotations

import json
import os
from argparse import ArgumentParser
from pathlib import Path

from .chart import draw_chart
from .run import benchmark_bundle
from .table import format_markdown


def main() -> None:
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("bundles", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("bench"))
    parser.add_argument("--quick", action="store_true", help="time only each model's first case")
    parser.add_argument("--without-bf16", action="store_true", help="hide bf16 from OpenVINO and PyTorch (AVX-512)")
    options = parser.parse_args()
    if options.without_bf16:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"
    options.out.mkdir(parents=True, exist_ok=True)
    for bundle_path in options.bundles:
        report = benchmark_bundle(bundle_path, options.quick)
        name = report["model"] + ("" if report["machine"]["bf16"] else ".without-bf16")
        (options.out / f"{name}.json").write_text(json.dumps(report, indent=1))
    reports = [json.loads(path.read_bytes()) for path in sorted(options.out.glob("*.json"))]
    if not reports:
        parser.error(f"name a bundle: {options.out} holds no figures yet")
    reports.sort(key=lambda report: not report["machine"]["bf16"])
    table = "\n".join(map(format_markdown, reports))
    (options.out / "table.md").write_text(table, encoding="utf-8")
    draw_chart(reports, options.out / "chart.png")
    print(table)


if __name__ == "__main__":
    main()
