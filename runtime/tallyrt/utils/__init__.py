"""Helpers that know nothing of counting: files, timing, optional imports and prefetching."""
