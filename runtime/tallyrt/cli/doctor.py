"""`tallyrt doctor`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from .common import add_device_option


def register_command(subparsers: Any) -> None:
    """Add `doctor` and its options to the parser."""
    parser = subparsers.add_parser("doctor", help="show what is installed, and check a bundle")
    parser.set_defaults(run=_run_doctor)
    parser.add_argument("--model", metavar="BUNDLE", help="a bundle to verify, and to run on each installed back end")
    add_device_option(parser)


def _run_doctor(options: Namespace) -> None:
    from .diagnostics import generate_diagnostics

    for line in generate_diagnostics(options.model, options.device):
        print(line, flush=True)
