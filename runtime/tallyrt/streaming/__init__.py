"""Counting directories, videos and cameras, locally or on Ray."""
