"""The runtime's commands. Results go to stdout, and all other messages to stderr."""

from __future__ import annotations

from typing import Any

from . import count, doctor, evaluate, serve


def register_commands(subparsers: Any) -> None:
    """Add the runtime's commands to the parser. Other packages add theirs through `tallyrt.commands` entry points."""
    for module in (count, evaluate, serve, doctor):
        module.register_command(subparsers)
