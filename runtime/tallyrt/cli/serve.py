"""`tallyrt serve`."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from tallyrt.errors import Error, format_exception_message
from tallyrt.server.limits import Limits

from .common import add_model_options, load_counter

_LIMIT_HELP = {
    "workers": "concurrent counts of similar cost",
    "queue": "queued requests; further ones get a 503",
    "cache_mb": "megabytes for cached images and their features",
    "max_upload_mb": "megabytes in a request",
    "max_megapixels": "megapixels in an image",
    "max_tile_megapixels": "megapixels of tiles in a count, after scaling and with overlap and padding",
    "count_timeout_seconds": "seconds that a request may run",
}
_GIL_SWITCH_INTERVAL_SECONDS = (
    0.0005  # at the default 5 ms, a long count's Python code delays a small count's every step
)


def register_command(subparsers: Any) -> None:
    """Add `serve` and its options to the parser."""
    parser = subparsers.add_parser("serve", help="count over HTTP, and in a web page")
    parser.set_defaults(run=_run_serve, extra="serve")
    add_model_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s; all but loopback need a token")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 selects a free port")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="a file with the token; or set TALLYRT_TOKEN")
    for name, help_text in _LIMIT_HELP.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        parser.add_argument(flag, type=type(default), default=default, metavar="N", help=f"{help_text} ({default:g})")


def _read_token(token_path: Path | None) -> str | None:
    try:
        return token_path.read_text("latin-1").strip() if token_path else os.environ.get("TALLYRT_TOKEN")
    except OSError as error:  # the message omits the path, because it may be the token itself
        raise Error(f"--token-file takes a file that holds the token: {format_exception_message(error)}") from None


def _run_serve(options: Namespace) -> None:
    from tallyrt.server.lifecycle import Server

    limits = Limits(**{name: getattr(options, name) for name in _LIMIT_HELP})
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    token = _read_token(options.token_file)
    with Server(options.host, options.port, token, limits) as server, suppress(KeyboardInterrupt):
        counter = load_counter(options)
        server.attach_counter(counter, options.refine)
        print(f"serving {counter.bundle.model} on {counter.backend} at {server.url}", file=sys.stderr, flush=True)
        server.wait_until_interrupted()
