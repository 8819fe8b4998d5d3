"""The repository's root, and the shared data that some tests need."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("TALLYRT_SHARED", ROOT.parent / "shared"))


def require_shared_directory(relative_path, description):
    """Return a directory of the shared data, or skip the test if it is absent."""
    if not (SHARED / relative_path).is_dir():
        pytest.skip(f"needs {description} in {SHARED / relative_path}")
    return SHARED / relative_path
