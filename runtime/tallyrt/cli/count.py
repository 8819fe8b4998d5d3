"""`tallyrt count`."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tallyrt.errors import Error, PromptError
from tallyrt.outputs.formats import FORMATS, infer_format_name

from .common import add_box_option, add_model_options, add_selection_options, load_counter, print_error, show_progress

if TYPE_CHECKING:
    from tallyrt.outputs.frame import Frame
    from tallyrt.streaming.count_config import CountJobConfig


def register_command(subparsers: Any) -> None:
    """Add `count` and its options to the parser."""
    parser = subparsers.add_parser("count", help="count objects in images, directories, videos and cameras")
    parser.set_defaults(run=_run_count)
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="image or video files, directories, globs, camera URLs or /dev/videoN; boxes refer to the first frame",
    )
    add_model_options(parser)
    exemplar_group = parser.add_mutually_exclusive_group()
    add_box_option(exemplar_group)
    exemplar_group.add_argument(
        "--prompt",
        action="append",
        metavar="[NAME=]FILE",
        help="a saved prompt; repeat it for several kinds of object. Without this or boxes, GeCo counts zero-shot",
    )
    parser.add_argument("--save-prompt", metavar="FILE", help="save the boxes as a prompt for other images")
    parser.add_argument("--masks", action="store_true", help="also segment each object")
    parser.add_argument("--regions", metavar="FILE", help='also count inside polygons: {"name": [[x, y], ...]}')
    parser.add_argument("--format", choices=FORMATS, help="default: inferred from the suffix of --out, or else text")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the results to this new file, not to stdout")
    parser.add_argument("--resume", action="store_true", help="append to --out, and skip the frames that it contains")
    parser.add_argument("--overlay", type=Path, metavar="DIR", help="save an image or a video of each result here")
    add_selection_options(parser)
    parser.add_argument("--ray", action="store_true", help="count images on RAY_ADDRESS's cluster, or on a local one")
    parser.add_argument("--workers", type=int, help="with --ray: the number of actors (default: as many as fit)")


def _run_count(options: Namespace) -> int:
    from tallyrt.streaming.count_job import CountJob

    job = CountJob(_create_job_config(options))
    counter, stdout = load_counter(options), sys.stdout
    with redirect_stdout(sys.stderr):  # Ray prints to stdout when a worker dies
        summary = job.run(counter, stdout, _ConsoleReporter(options.out))
    if summary.result_count:
        print(f"counted with {counter.backend} in {counter.precision}", file=sys.stderr)
    return 1 if summary.error_count else 0


def _create_job_config(options: Namespace) -> CountJobConfig:
    from tallyrt.core.count_options import CountOptions
    from tallyrt.core.prompt import Prompt
    from tallyrt.core.regions import load_regions
    from tallyrt.streaming.count_config import CountJobConfig

    if options.device is not None and options.ray:
        raise Error("--device cannot go with --ray, which assigns each worker a GPU: set CUDA_VISIBLE_DEVICES instead")
    return CountJobConfig(
        sources=options.sources,
        boxes=options.box,
        prompts={name: Prompt.load(path) for name, path in _parse_prompt_arguments(options.prompt or []).items()},
        regions=load_regions(options.regions) if options.regions else {},
        options=CountOptions(
            masks=options.masks, threshold=options.threshold, refine=options.refine, scale=options.scale
        ),
        format_name=options.format or infer_format_name(options.out),
        output_path=options.out,
        resume=options.resume,
        overlay_directory=options.overlay,
        prompt_output_path=options.save_prompt,
        use_ray=options.ray,
        ray_workers=options.workers,
        ray_threads=options.threads,
    )


def _parse_prompt_arguments(arguments: list[str]) -> dict[str, str]:
    """Return the path of each `[NAME=]FILE` by name. NAME defaults to the file's stem, or to "" for a single prompt."""
    paths_by_name = {}
    for argument in arguments:
        if not Path(argument).exists() and (match := re.fullmatch("(.+?)=(.+)", argument)):
            name, path = match.groups()
        else:
            name, path = Path(argument).stem if len(arguments) > 1 else "", argument
        if name in paths_by_name:
            raise PromptError(f"two prompts are named {name!r}: name each with --prompt NAME=FILE")
        paths_by_name[name] = path
    return paths_by_name


@dataclass(frozen=True)
class _ConsoleReporter:
    """A `CountReporter` that prints to stderr."""

    output_path: Path | None

    def report_resume(self, skipped_file_count: int) -> None:
        print(f"skipped {skipped_file_count} that {self.output_path} holds", file=sys.stderr)

    def report_error(self, message: str) -> None:
        print_error(message)

    def track_progress(self, frames: Iterable[Frame], total: int | None) -> Iterable[Frame]:
        return show_progress(frames, "counting", total)
