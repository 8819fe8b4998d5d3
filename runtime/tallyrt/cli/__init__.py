"""The `tallyrt` command. It parses and prints; each command imports its work only when it runs."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from typing import NoReturn

from tallyrt.errors import Error, format_exception_message
from tallyrt.outputs.interrupts import TerminationInterrupt, raise_on_termination
from tallyrt.streaming.sources import redact_url

from . import commands
from .common import print_error


class _OneLineErrorParser(argparse.ArgumentParser):
    """Reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        message = " ".join(map(redact_url, message.split(" ")))  # it may quote a camera URL with a password
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(prog="tallyrt", description="Count objects from a few examples, and people in crowds.")
    parser.add_argument("--version", action="version", version=f"tallyrt {version('tallyrt')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.register_commands(subparsers)
    for entry_point in entry_points(group="tallyrt.commands"):
        entry_point.load()(subparsers)
    return parser


def _attach_box_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--box VALUE` as `--box=VALUE`, because argparse would parse "-2,0,9,9" as an option."""
    joined = "\0".join(arguments).replace("--box\0", "--box=")
    return joined.split("\0") if joined else []


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    options = _build_parser().parse_args(_attach_box_values(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # print a non-UTF-8 file name as its original bytes
    logging.basicConfig(format="%(name)s: %(message)s")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow warns at half of its hard limit
    try:
        with raise_on_termination():
            return int(options.run(options) or 0)
    except Error as error:
        print_error(error)
    except ModuleNotFoundError as error:
        if "extra" not in options:
            raise
        print_error(f"this command needs {error.name}: install tallyrt's `{options.extra}` extra")
    except TerminationInterrupt as interrupt:
        print_error("terminated")
        return 128 + interrupt.signal_number
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` closing the pipe needs no message
            print_error(f"{error.filename or 'output'}: {format_exception_message(error)}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
    return 1
