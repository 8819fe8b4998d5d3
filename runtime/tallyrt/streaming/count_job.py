"""Counting sources into rows and overlays: the work of `tallyrt count`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, TextIO

from tallyrt.core.encoded import Encoded
from tallyrt.core.prompt import Prompt
from tallyrt.counters.base import Counter
from tallyrt.errors import ImageError
from tallyrt.outputs.destinations import Destination, TextStreamDestination
from tallyrt.outputs.formats import FORMATS, DocumentFormat, OutputFormat
from tallyrt.outputs.frame import Frame
from tallyrt.outputs.resumable_document import ResumableDocument
from tallyrt.outputs.resumable_file import ResumableFile, open_resumable_file

from .count_config import CountJobConfig
from .frame_writer import FrameWriter
from .frames import FrameCounter, FrameGenerator, read_frames
from .overlay_files import OverlayWriter, is_overlay_file
from .ray_job import count_on_ray
from .sources import get_source_key, is_video, list_sources


class CountReporter(Protocol):
    """Receives the events of a count job."""

    def report_resume(self, skipped_file_count: int) -> None:
        """Called before counting, if earlier runs completed any source."""

    def report_error(self, message: str) -> None:
        """Called for each failed frame, and once if the resumed output contains errors."""

    def track_progress(self, frames: Iterable[Frame], total: int | None) -> Iterable[Frame]:
        """Return an iterable over `frames`. `total` is their number, or None if a source is a video."""


class _SilentReporter:
    def report_resume(self, skipped_file_count: int) -> None:
        pass

    def report_error(self, message: str) -> None:
        pass

    def track_progress(self, frames: Iterable[Frame], total: int | None) -> Iterable[Frame]:
        return frames


@dataclass(frozen=True)
class CountSummary:
    """The frames that this run counted, and the errors in its output, including those of resumed runs."""

    result_count: int
    error_count: int


class CountJob:
    """A count of many sources. The constructor checks the paths and lists the files, so it fails without a model."""

    def __init__(self, config: CountJobConfig) -> None:
        config.check_output_paths()
        files = list_sources(config.sources)
        self.config = config
        self.compact_output = _should_use_compact_output(config, files)
        self.files = files if self.compact_output else _remove_duplicates_and_outputs(config, files)

    def run(self, counter: Counter, output_stream: TextIO, reporter: CountReporter | None = None) -> CountSummary:
        """Count the files, and write the rows to the configured output path or else to `output_stream`.

        An unreadable file is reported and skipped, unless `boxes` refer to it. Other failures raise `Error`.
        """
        config, reporter = self.config, reporter or _SilentReporter()
        prompts: Mapping[str, Prompt] = config.prompts
        exemplar_frame, exemplars = None, {}
        if config.boxes:
            exemplar_frame, image = _read_first_frame(self.files)
            prompts = {"": counter.prompt(image, config.boxes)}
            exemplars[exemplar_frame.source, exemplar_frame.index] = config.boxes
        frame_counter = FrameCounter(counter, prompts or None, config.options)
        output_format = FORMATS[config.format_name](list(frame_counter.prompts), config.regions, self.compact_output)
        overlay_writer = None
        if config.overlay_directory:
            overlay_writer = OverlayWriter(config.overlay_directory, self.files, config.regions)

        with self._open_destination(output_format, frame_counter, output_stream) as destination:
            if config.prompt_output_path:
                prompts[""].save(config.prompt_output_path)
            writer = FrameWriter(output_format, destination, overlay_writer, exemplars, reporter.report_error)
            files = self._list_pending_files(destination, reporter)
            total = None if any(map(is_video, files)) else len(files)
            with closing(self._count_files(frame_counter, files, exemplar_frame, writer.needs_frame)) as frames:
                writer.write_frames(reporter.track_progress(frames, total))
        return CountSummary(writer.result_count, writer.error_count + destination.earlier_error_count)

    @contextmanager
    def _open_destination(
        self, output_format: OutputFormat, frame_counter: FrameCounter, stream: TextIO
    ) -> Iterator[Destination]:
        config, header = self.config, output_format.format_header()
        if not config.output_path:
            yield TextStreamDestination(stream, header)
            return
        settings, sources = _collect_resume_settings(config, frame_counter), list(map(get_source_key, self.files))
        create_destination = (
            partial(ResumableDocument, output_format) if isinstance(output_format, DocumentFormat) else ResumableFile
        )
        with open_resumable_file(
            config.output_path, header, settings, config.resume, sources, create_destination
        ) as destination:
            yield destination

    def _list_pending_files(self, destination: Destination, reporter: CountReporter) -> list[str]:
        """Return the files that no earlier run completed, and report what those runs wrote."""
        files = [file for file in self.files if get_source_key(file) not in destination.completed_sources]
        if destination.completed_sources:
            reporter.report_resume(len(self.files) - len(files))
        if error_count := destination.earlier_error_count:
            reporter.report_error(f"{self.config.output_path} holds {error_count} errors from an earlier run")
        return files

    def _count_files(
        self,
        frame_counter: FrameCounter,
        files: list[str],
        exemplar_frame: Frame | None,
        needs_frame: Callable[[Frame], bool],
    ) -> FrameGenerator:
        """Yield the counted frames. If `exemplar_frame` is the first file, its pixels and features are reused."""
        if self.config.use_ray:
            yield from count_on_ray(frame_counter, files, self.config.ray_workers, self.config.ray_threads)
            return
        reused_frames = []
        if exemplar_frame and exemplar_frame.index is None and files[:1] == [exemplar_frame.source]:
            reused_frames, files = [exemplar_frame], files[1:]
        with closing(read_frames(files)) as frames:
            yield from map(frame_counter.count_frame, filter(needs_frame, chain(reused_frames, frames)))


def _should_use_compact_output(config: CountJobConfig, files: list[str]) -> bool:
    """Return whether the job only prints one count for each image file that the user named.

    Its output then has no error rows and no optional CSV columns, and a file that is named twice is counted twice.
    """
    has_only_named_images = files == list(config.sources) and not any(map(is_video, files))
    has_named_prompts = any(config.prompts)
    return has_only_named_images and not (has_named_prompts or config.regions or config.output_path or config.use_ray)


def _remove_duplicates_and_outputs(config: CountJobConfig, files: list[str]) -> list[str]:
    """Return each file once, without the job's own outputs or the overlays that a directory or a glob matched."""
    files_by_key = {get_source_key(file): file for file in files}
    output_keys, named_files, directory = config.get_output_keys(), set(config.sources), config.overlay_directory
    remaining_files = [
        file
        for key, file in files_by_key.items()
        if key not in output_keys and (not directory or file in named_files or not is_overlay_file(file, directory))
    ]
    if files and not remaining_files:
        raise ImageError(f"the sources hold only this job's outputs or an earlier run's overlays, such as {files[0]}")
    return remaining_files


def _read_first_frame(files: list[str]) -> tuple[Frame, Encoded]:
    """Return the first frame and its image, which retains its features so that the count reuses the prompt's."""
    with closing(read_frames(files[:1])) as frames:
        frame = next(frames)
    if frame.image is None:
        raise ImageError(frame.error)
    image = Encoded(frame.image.pixels)
    return replace(frame, image=image), image


def _collect_resume_settings(config: CountJobConfig, frame_counter: FrameCounter) -> dict[str, Any]:
    """Return every setting that affects a row. A run can be resumed only with equal settings."""
    counter = frame_counter.counter
    return {
        "format": config.format_name,
        "model": (counter.bundle.weights_hash, asdict(counter.bundle.settings)),
        "backend": counter.backend,
        "precision": counter.precision,
        "prompts": [(name, prompt and _fingerprint_prompt(prompt)) for name, prompt in frame_counter.prompts.items()],
        "regions": [(name, region.corners.tolist()) for name, region in config.regions.items()],
        **asdict(frame_counter.options),
    }


def _fingerprint_prompt(prompt: Prompt) -> tuple[Any, ...]:
    """Identify a prompt by its crops, because the low bits of its prototypes vary by machine."""
    return zlib.crc32(prompt.sheet.tobytes()), prompt.sheet_boxes.tolist(), prompt.scale
