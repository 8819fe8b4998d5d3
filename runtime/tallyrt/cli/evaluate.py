"""`tallyrt eval`."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tallyrt.outputs.paths import check_overwrite_allowed, generate_numbered_paths, has_signature, select_output_path
from tallyrt.utils.files import write_atomically

from .common import add_model_options, add_selection_options, load_counter, show_progress

_REPORT_HEADER_PATTERN = rb'\A\{\r?\n "mae": [^,]+,\r?\n "data": '


def register_command(subparsers: Any) -> None:
    """Add `eval` and its options to the parser."""
    parser = subparsers.add_parser("eval", help="measure count errors on labeled images")
    parser.set_defaults(run=_run_eval, extra="eval")
    add_model_options(parser)
    parser.add_argument("--data", required=True, metavar="PATH", help="a data set directory, a label file or data.yaml")
    parser.add_argument("--split", required=True, metavar="NAME", help="`all` for a data set with no splits")
    parser.add_argument("--classes", type=_parse_names, metavar="A,B", help="count only these (default: every class)")
    parser.add_argument("--shots", type=int, help="GeCo's exemplars for each image (default: 3; 0 is zero-shot)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the report (default: a new eval-SPLIT.json)")
    add_selection_options(parser)


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _run_eval(options: Namespace) -> None:
    from tallyrt.core.count_options import CountOptions
    from tallyrt.datasets import read_dataset
    from tallyrt.evaluation.contact_sheet import FILE_SIGNATURE, ContactSheet
    from tallyrt.evaluation.evaluate import evaluate_counter

    check_overwrite_allowed(options.out, partial(has_signature, pattern=_REPORT_HEADER_PATTERN), "report")
    samples = read_dataset(options.data, options.split, options.classes)
    counter, sheet = load_counter(options), ContactSheet()
    report_path = options.out or select_output_path(generate_numbered_paths(Path(f"eval-{options.split}.json")))
    report = None
    try:
        # The file is opened first, so that an unwritable path fails before the evaluation.
        with write_atomically(report_path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
            count_options = CountOptions(threshold=options.threshold, refine=options.refine, scale=options.scale)
            progress = partial(show_progress, action="evaluating")
            report = evaluate_counter(counter, samples, options.shots, count_options, sheet=sheet, progress=progress)
            dataset_options = {name: getattr(options, name) for name in ("data", "split", "classes")}
            json.dump({"mae": report["mae"], **dataset_options, **report}, file, indent=1)  # see _REPORT_HEADER_PATTERN
    finally:
        if report:  # a failed write must not also lose the summary
            _print_summary(report, counter.supports_zero_shot)
    print(f"settings and per-image errors: {report_path}")
    sheet_path = _select_sheet_path(report_path, FILE_SIGNATURE)
    sheet.save(sheet_path)
    print(f"the worst images: {sheet_path}")


def _print_summary(report: dict[str, Any], supports_zero_shot: bool) -> None:
    settings, image_count, query_count = report["settings"], report["image_count"], len(report["images"])
    details = [f"{image_count} images"]
    if query_count > image_count:
        details.append(f"{query_count} pairs of image and class")
    if settings["shots"]:
        details.append(f"up to {settings['shots']} exemplars each")
    elif supports_zero_shot:
        details.append("zero-shot")
    print(f"MAE {report['mae']:.2f}  RMSE {report['rmse']:.2f}  ({', '.join(details)})")
    if "ap" in report:
        print(f"AP {100 * report['ap']:.2f}  AP50 {100 * report['ap50']:.2f}")
    if report["left_out"]:
        print(f"{len(report['left_out'])} left out, with no object to take as an exemplar")
    print(f"{report['mean_ms']:.0f} ms an image on average, with {settings['backend']} in {settings['precision']}")


def _select_sheet_path(report_path: Path, signature: bytes) -> Path:
    """Return the report's path as a PNG or, if that is a file without `signature`, the first usable numbered path."""
    fallback_paths = generate_numbered_paths(report_path.with_name(f"{report_path.stem}-sheet.png"))
    candidates = chain([report_path.with_suffix(".png")], fallback_paths)
    return select_output_path(candidates, partial(has_signature, pattern=re.escape(signature)))
