"""An LRU cache of uploaded images and their features, so that several counts share them."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cachetools import LRUCache
from starlette.exceptions import HTTPException

from tallyrt.core.encoded import Encoded

_ENTRY_OVERHEAD_BYTES = 4096  # so that the number of tiny images is bounded too


@dataclass(frozen=True)
class _CacheEntry:
    file_name: str
    encoded: Encoded
    nbytes: int


class ImageCache:
    """Stores images by random ID, within `megabytes`. It is safe to call from several threads."""

    def __init__(self, megabytes: float) -> None:
        self._entries: LRUCache[str, _CacheEntry] = LRUCache(megabytes * 1e6, lambda entry: entry.nbytes)
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> float:
        """The total size of the entries."""
        return self._entries.currsize

    def add_image(self, file_name: str, encoded: Encoded) -> str:
        """Store an image, and return its ID. Raises a 413 `HTTPException` if it is larger than the cache."""
        image_id = secrets.token_hex(16)
        if not self._store_entry(image_id, file_name, encoded):
            megabytes = self._entries.maxsize / 1e6
            raise HTTPException(413, f"the image is larger than the cache of {megabytes:g} MB: send it with each count")
        return image_id

    @contextmanager
    def borrow_image(self, image_id: str) -> Iterator[tuple[str, Encoded]]:
        """Yield an image's file name and the image. Raises a 404 `HTTPException` if it is not cached.

        A count adds features, so the entry's size is updated on exit. An entry that no longer fits loses its features.
        """
        with self._lock:
            entry = self._entries.get(image_id)
        if entry is None:
            raise HTTPException(404, "image_id is unknown, or its image was evicted: send it to /images again")
        try:
            yield entry.file_name, entry.encoded
        finally:
            if not self._store_entry(image_id, entry.file_name, entry.encoded):
                self._store_entry(image_id, entry.file_name, Encoded(entry.encoded.pixels))

    def _store_entry(self, image_id: str, file_name: str, encoded: Encoded) -> bool:
        """Insert or replace an entry, and return whether it fits."""
        entry = _CacheEntry(file_name, encoded, encoded.nbytes + len(file_name) + _ENTRY_OVERHEAD_BYTES)
        if entry.nbytes > self._entries.maxsize:
            return False
        with self._lock:
            self._entries.pop(image_id, None)  # otherwise its old size would cause needless evictions
            self._entries[image_id] = entry
        return True
