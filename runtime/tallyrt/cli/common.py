"""The options and console output that several commands share."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Sized
from typing import Any

import tallyrt


def print_error(error: object) -> None:
    """Print an exception or a message to stderr, in one line."""
    print("tallyrt: error:", *str(error).splitlines(), file=sys.stderr)


def _parse_box(text: str) -> tuple[float, ...]:
    try:
        x1, y1, x2, y2 = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not four numbers X1,Y1,X2,Y2") from None
    return x1, y1, x2, y2


def add_box_option(parser: Any) -> None:
    """Add the repeatable `--box` to a parser or an argument group."""
    parser.add_argument(
        "--box", type=_parse_box, action="append", metavar="X1,Y1,X2,Y2", help="an exemplar; give 1 to 32"
    )


def add_device_option(parser: ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument("--device", type=int, metavar="N", help="the index of the GPU to run on (default: 0, if any)")


def add_model_options(parser: ArgumentParser) -> None:
    """Add the options that `load_counter` reads, and `--refine`."""
    parser.add_argument("--model", required=True, metavar="BUNDLE", help="a directory made by `tallyrt export`")
    parser.add_argument("--backend", default="auto", metavar="NAME", help="auto (default), tensorrt, openvino, ...")
    parser.add_argument("--precision", default="auto", help="auto (default), fp32, fp16 (GPU), bf16 or int8 (CPU)")
    add_device_option(parser)
    parser.add_argument("--threads", type=int, help="CPU threads (default: every core)")
    parser.add_argument("--refine", default="window", help="SAM refinement: window (default), full or none")


def add_selection_options(parser: ArgumentParser) -> None:
    """Add `--threshold` and `--scale`."""
    parser.add_argument("--threshold", type=float, help="keep confidences above this, instead of the model's rule")
    parser.add_argument("--scale", type=float, help="GauNet: resize each image by this factor first")


def load_counter(options: Namespace) -> tallyrt.Counter:
    """Load the counter that the options of `add_model_options` describe."""
    return tallyrt.load(
        options.model, options.backend, precision=options.precision, threads=options.threads, device=options.device
    )


def show_progress(items: Iterable[Any], action: str, total: int | None = None) -> Any:
    """Wrap `items` in a progress bar labeled `action`, which appears on a terminal after one second."""
    from tqdm import tqdm

    total = len(items) if isinstance(items, Sized) else total
    return tqdm(items, action, total, unit="image", disable=True if total == 1 else None, delay=1, leave=False)
