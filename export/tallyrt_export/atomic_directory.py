"""Replacing a bundle's directory so that an interruption leaves the previous bundle intact."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tallyrt.core.bundle import ENGINE_CACHE_NAME, MANIFEST_NAME
from tallyrt.errors import ExportError, format_exception_message


@contextmanager
def replace_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory that becomes `output_directory` if the block succeeds.

    Files that the user put in `output_directory` are kept.

    Raises:
        ExportError: `output_directory` is not writable, is locked by another export, contains the working directory,
            is neither empty nor a bundle, or has a user's file with the name of a file of the new bundle.
    """
    target = output_directory.resolve()
    staging, backup, lock = (target.parent / f".{target.name}.{suffix}" for suffix in ("partial", "previous", "lock"))
    try:
        if Path.cwd().is_relative_to(target):
            raise ExportError(f"an export replaces {target}, so it cannot be run from inside it")
        obsolete_names = _list_bundle_files(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            _restore_and_clean_up(target, staging, backup)  # after an export that was killed
            staging.mkdir()
            try:
                yield staging
                if target.exists():
                    new_names = {path.name for path in staging.iterdir()}
                    if obsolete_names:
                        _check_no_user_file_replaced(target, new_names - obsolete_names)
                    _copy_user_files(target, staging, obsolete_names | new_names)
                    target.rename(backup)
                staging.rename(target)
            finally:
                _restore_and_clean_up(target, staging, backup)
    except Timeout:
        raise ExportError(f"another export is writing {target}") from None
    except OSError as error:
        raise ExportError(f"cannot write {target}: {format_exception_message(error)}") from error


def _list_bundle_files(directory: Path) -> set[str]:
    """Return the names that an earlier export wrote to `directory`, if known. Reject any other non-empty directory."""
    if not directory.exists() or not any(directory.iterdir()):
        return set()
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        if "weights_hash" in manifest:
            return {MANIFEST_NAME, ENGINE_CACHE_NAME, *manifest["files"]}
    if any((directory / f"{stage}.fp32.onnx").exists() for stage in ("box_encoder", "peaks")):
        return set()  # a bundle whose manifest is corrupt
    raise ExportError(f"{directory} is neither empty nor a bundle: choose another output directory")


def _check_no_user_file_replaced(directory: Path, added_names: set[str]) -> None:
    """Raise `ExportError` if `directory` has one of `added_names`, which its earlier export did not write."""
    if names := added_names & {path.name for path in directory.iterdir()}:
        raise ExportError(
            f"{directory / min(names)} is not part of the bundle, and the export would replace it: move it"
        )


def _copy_user_files(source: Path, destination: Path, excluded_names: set[str]) -> None:
    """Copy the tree at `source`, except for the top-level entries in `excluded_names`."""

    def get_ignored_names(directory: str, _: list[str]) -> set[str]:
        return excluded_names if Path(directory) == source else set()

    shutil.copytree(source, destination, symlinks=True, ignore=get_ignored_names, dirs_exist_ok=True)


def _restore_and_clean_up(target: Path, staging: Path, backup: Path) -> None:
    """Restore `target` from `backup` if it is missing, then delete both temporary directories."""
    if backup.exists() and not target.exists():
        backup.rename(target)
    for directory in (staging, backup):
        shutil.rmtree(directory, ignore_errors=True)
