"""Packages that only some features need."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tallyrt.errors import Error, format_exception_message


def import_extra(module: str, extra: str) -> Any:
    """Import and return `module`. If it is missing, raise an `Error` that names the `extra` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module}: install tallyrt's `{extra}` extra ({format_exception_message(error)})"
        ) from error
