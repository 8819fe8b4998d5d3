"""Saving the overlays of a stream: a PNG for each image, and an MP4 for each video."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tallyrt.core.regions import Region
from tallyrt.outputs.frame import Frame
from tallyrt.outputs.overlay import draw_overlay
from tallyrt.outputs.overlay_png import OVERLAY_SIGNATURE, is_overlay_png, save_overlay_png
from tallyrt.outputs.paths import generate_numbered_paths, select_output_path
from tallyrt.utils.optional_imports import import_extra

from .sources import is_url, is_video, redact_url
from .video import open_video_writer


def is_overlay_file(file: str, overlay_directory: Path) -> bool:
    """Return whether `file` is an overlay that an `OverlayWriter` wrote to `overlay_directory`."""
    path = Path(file)
    has_overlay_name = re.search(r"-overlay(-\d+)?\.(png|mp4)$", file) is not None
    is_candidate = has_overlay_name and path.parent.resolve() == overlay_directory.resolve() and path.is_file()
    return is_candidate and _has_overlay_signature(path)


def _has_overlay_signature(path: Path) -> bool:
    if path.suffix == ".png":
        return is_overlay_png(path)
    av = import_extra("av", "video")
    try:
        with av.open(str(path.absolute()), format="mp4") as container:
            return bool(container.metadata.get("comment") == OVERLAY_SIGNATURE)
    except av.FFmpegError:
        return False


class OverlayWriter:
    """Writes `NAME-overlay.png` and `NAME-overlay.mp4`, numbered if the name repeats or is in use.

    It replaces only an earlier run's overlay, and only if that is not one of `input_files`.
    """

    def __init__(self, directory: Path, input_files: Iterable[str], regions: Mapping[str, Region]) -> None:
        self._directory, self._regions = directory.resolve(), regions
        self._input_paths = {Path(file).resolve() for file in input_files if not is_url(file)}
        self._candidates_by_name: dict[str, Iterator[Path]] = {}

    def reserve_path(self, source: str) -> Path:
        """Return the path for the overlay of `source`. No later call returns the same path."""
        name = f"{Path(redact_url(source)).stem}-overlay.{'mp4' if is_video(source) else 'png'}"
        candidates = self._candidates_by_name.setdefault(name, generate_numbered_paths(self._directory / name))
        return select_output_path(
            (path for path in candidates if path not in self._input_paths), _has_overlay_signature
        )

    @contextmanager
    def open_source(self) -> Iterator[Callable[[Frame, ArrayLike | None], None]]:
        """Yield a function that saves each counted frame of one source, with its exemplar boxes if it has any."""
        write_video_frame = None

        def save_overlay(frame: Frame, exemplars: ArrayLike | None) -> None:
            nonlocal write_video_frame
            overlay = draw_overlay(frame.image or frame.source, frame.results, exemplars, self._regions)
            if frame.index is None:
                save_overlay_png(overlay, self.reserve_path(frame.source))
                return
            if write_video_frame is None:
                video_path = self.reserve_path(frame.source)
                write_video_frame = stack.enter_context(open_video_writer(video_path, overlay.size))
            write_video_frame(np.asarray(overlay), frame.time)

        with ExitStack() as stack:
            yield save_overlay
