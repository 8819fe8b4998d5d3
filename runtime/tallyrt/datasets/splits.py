"""Selecting a split by its name."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tallyrt.errors import DataError

SPLIT_DIRECTORY_PATTERNS = ("[Tt]rain*", "[Vv]al*", "[Tt]est*")


def select_split[Split](root: Path, splits: Mapping[str, Split], split: str) -> Split:
    """Return the entry of `splits`, whose keys are lowercase, for `split`. Raises `DataError` if `root` has none."""
    if split.lower() not in splits:
        raise _create_split_error(root, splits, split)
    return splits[split.lower()]


def select_split_or_whole[Split](root: Path, splits: Mapping[str, Split], whole: Split, split: str) -> Split:
    """Return the entry of `splits` for `split`. If `splits` is empty, "all" and "train" select `whole`.

    They also select "default", CVAT's name for no split, if it is the only entry. A short name such as "val" also
    selects "Valid" or "val2017", if only one split matches it.
    """
    if splits.keys() <= {"default"}:
        splits = dict.fromkeys(("all", "train"), splits.get("default", whole))
    if split in splits:
        return splits[split]
    for normalize in (str.lower, shorten_split_name):
        if len(matches := [name for name in splits if normalize(name) == split.lower()]) == 1:
            return splits[matches[0]]
    raise _create_split_error(root, splits, split)


def shorten_split_name(name: str) -> str:
    """Return "val" for "Validation", "valid" or "val2017", and likewise for "train" and "test"."""
    return re.sub(r"(id|idation|ing)?\d*$", "", name.lower(), count=1)


def is_split_name(name: str) -> bool:
    """Return whether `name` is a spelling of "train", "val" or "test"."""
    return shorten_split_name(name) in ("train", "val", "test")


def _create_split_error(root: Path, splits: Iterable[str], split: str) -> DataError:
    return DataError(f"{root} has no split {split!r}; it has: {', '.join(sorted(splits))}")
