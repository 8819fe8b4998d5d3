"""Results as text, JSON Lines, CSV or COCO. A new format subclasses `OutputFormat`, and is listed in `FORMATS`.

`tallyrt --help` imports this module, so it must not import NumPy at the top level.
"""

from __future__ import annotations

import csv
import io
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

from .unbuffered_io import append_or_roll_back, read_complete_lines

if TYPE_CHECKING:
    from pathlib import Path

    from tallyrt.core.regions import Region
    from tallyrt.core.result import Mask, Result

    from .frame import Frame

_FORMAT_NAMES_BY_SUFFIX = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco"}
_MAX_COCO_ID_FIELDS_LENGTH = len(f'"id": {10**12}, "image_id": {10**12}, ')


def infer_format_name(output_path: Path | None) -> str:
    """Return the key in `FORMATS` that the suffix of `output_path` implies, or else "text"."""
    return _FORMAT_NAMES_BY_SUFFIX.get(output_path.suffix.lower(), "text") if output_path else "text"


def encode_mask_rle(mask: Mask, size: tuple[int, int]) -> dict[str, Any]:
    """Return COCO's uncompressed column-major RLE of `mask` in an image of `size`, computed from the crop alone."""
    import numpy as np

    width, height = size
    columns, rows = np.nonzero(np.diff(mask.pixels.T, axis=1, prepend=False, append=False))
    edges, occurrences = np.unique((columns + mask.x) * height + rows + mask.y, return_counts=True)
    edges = edges[(occurrences == 1) & (edges < width * height)]  # a run may continue into the next column
    return {"size": [height, width], "counts": np.diff(edges, prepend=0, append=width * height).tolist()}


def result_to_json(source: str, result: Result) -> dict[str, Any]:
    """Return `result` as the JSON object of one JSON Lines row or one HTTP response."""
    location_key = "xyxy" if result.has_boxes else "points"
    row = {
        "source": source,
        "count": round(result.count, 2),
        "width": result.size[0],
        "height": result.size[1],
        location_key: getattr(result, location_key).astype(float).round(2).tolist(),
        "confidence": result.confidence.astype(float).round(4).tolist(),
    }
    if result.masks is not None:
        row["masks"] = [encode_mask_rle(mask, result.size) for mask in result.masks]
    return row


class OutputFormat(ABC):
    """Formats one run's output: a header, the rows of each frame as it arrives, and a footer.

    With `compact_output`, errors get no rows, and CSV has only the columns `source` and `count`.
    """

    def __init__(self, prompt_names: list[str], regions: Mapping[str, Region], compact_output: bool = False) -> None:
        self.prompt_names, self.regions, self.compact_output = prompt_names, regions, compact_output

    def format_header(self) -> str:
        """Return the text before the first row."""
        return ""

    @abstractmethod
    def format_frame(self, frame: Frame) -> str:
        """Return the complete rows for a counted or failed frame."""

    def generate_footer(self) -> Iterator[str]:
        """Yield the text after the last row, in chunks."""
        yield from ()

    def _summarize_result(self, frame: Frame, prompt_name: str) -> dict[str, Any]:
        result = frame.results[prompt_name]
        summary = {**_get_frame_fields(frame), "count": round(result.count, 2)}
        if prompt_name:
            summary["prompt"] = prompt_name
        if self.regions:
            summary["regions"] = {name: round(region.count(result), 2) for name, region in self.regions.items()}
        return summary


def _get_frame_fields(frame: Frame) -> dict[str, Any]:
    """Return the fields that identify a frame: its source and, in a video, its index and time."""
    if frame.index is None:
        return {"source": frame.source}
    return {"source": frame.source, "frame": frame.index, "time": None if frame.time is None else round(frame.time, 3)}


class _LineFormat(OutputFormat):
    """A format with one line for each result or error."""

    def format_frame(self, frame: Frame) -> str:
        if frame.error is None:
            return "".join(
                self._format_row(self._summarize_result(frame, prompt_name), result)
                for prompt_name, result in frame.results.items()
            )
        if self.compact_output:
            return ""
        return self._format_row({**_get_frame_fields(frame), "count": None, "error": frame.error}, None)

    @abstractmethod
    def _format_row(self, row: dict[str, Any], result: Result | None) -> str:
        """Return one line. `result` is None if `row` has an error."""


class _TextFormat(_LineFormat):
    def _format_row(self, row: dict[str, Any], result: Result | None) -> str:
        label = ", ".join([row["source"], *(f"{key} {row[key]}" for key in ("frame", "prompt") if key in row)])
        if result is None:
            return f"{label}: error: {row['error']}\n"
        region_counts = ", ".join(f"{name}: {round(count, 1)}" for name, count in row.get("regions", {}).items())
        suffix = f" ({region_counts})" if region_counts else ""
        return f"{label}: {round(result.count, 1)}{suffix}\n"


class _JsonLinesFormat(_LineFormat):
    def _format_row(self, row: dict[str, Any], result: Result | None) -> str:
        return json.dumps(row if result is None else row | result_to_json(row["source"], result)) + "\n"


class _CsvFormat(_LineFormat):
    def format_header(self) -> str:
        columns = ["source", "count", "frame", "time", "prompt", "error"]
        return self._format_cells([*columns, *(f"count_{name}" for name in self.regions)])

    def _format_row(self, row: dict[str, Any], result: Result | None) -> str:
        source = _escape_csv_formula(row["source"], "./")  # this prefix names the same file
        prompt_name, error = (_escape_csv_formula(row.get(key, ""), "'") for key in ("prompt", "error"))
        cells = [source, row["count"], row.get("frame"), row.get("time"), prompt_name, error]
        return self._format_cells([*cells, *map(row.get("regions", {}).get, self.regions)])

    def _format_cells(self, cells: list[Any]) -> str:
        line = io.StringIO()
        # With its default terminator, CRLF, the writer quotes a cell that contains either character.
        csv.writer(line).writerow(cells[:2] if self.compact_output else cells)
        return line.getvalue().removesuffix("\r\n") + "\n"


def _escape_csv_formula(text: str, prefix: str) -> str:
    """Prepend `prefix` to a cell that a spreadsheet would evaluate as a formula."""
    return prefix + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


class DocumentFormat(OutputFormat):
    """A format that is one ASCII document, which is generated from a record of each frame when the run stops.

    `format_frame` buffers the records in a temporary file, and the footer is the whole document.
    """

    _record_file: IO[bytes] | None = None

    @abstractmethod
    def serialize_frame(self, frame: Frame) -> str:
        """Return the record of a counted or failed frame, which has no line feed."""

    @abstractmethod
    def compute_max_length(self, record: str) -> int:
        """Return an upper bound on the number of characters that `record` adds to the document."""

    @abstractmethod
    def generate_document(self, read_records: Callable[[], Iterable[str]]) -> Iterator[str]:
        """Yield the document in non-empty chunks. Each call of `read_records` iterates over all records."""

    def format_frame(self, frame: Frame) -> str:
        if self._record_file is None:  # `generate_footer` closes the file
            self._record_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        append_or_roll_back(self._record_file, f"{self.serialize_frame(frame)}\n".encode())
        return ""

    def generate_footer(self) -> Iterator[str]:
        if (record_file := self._record_file) is None:
            yield from self.generate_document(lambda: ())
            return
        with record_file:
            yield from self.generate_document(lambda: map(bytes.decode, read_complete_lines(record_file)))


class _CocoFormat(DocumentFormat):
    """One JSON object. A record holds a frame's entries by array name, without their IDs."""

    def serialize_frame(self, frame: Frame) -> str:
        if frame.error is not None:
            errors = [] if self.compact_output else [{**_get_frame_fields(frame), "error": frame.error}]
            return json.dumps({"errors": errors})
        annotations = [
            {"category_id": category_id, **annotation}
            for category_id, result in enumerate(frame.results.values(), start=1)
            for annotation in _generate_annotations(result)
        ]
        return json.dumps({"images": [self._create_image_entry(frame)], "annotations": annotations})

    def compute_max_length(self, record: str) -> int:
        return len(record) + _MAX_COCO_ID_FIELDS_LENGTH * record.count("{")

    def _create_image_entry(self, frame: Frame) -> dict[str, Any]:
        frame_fields = _get_frame_fields(frame)
        width, height = next(iter(frame.results.values())).size
        entry = {"file_name": frame_fields.pop("source"), "width": width, "height": height, **frame_fields}
        summaries = {prompt_name: self._summarize_result(frame, prompt_name) for prompt_name in frame.results}
        for key in ("count", "regions") if self.regions else ("count",):
            values_by_prompt = {prompt_name: summary[key] for prompt_name, summary in summaries.items()}
            entry[key] = values_by_prompt.get("", values_by_prompt)
        return entry

    def generate_document(self, read_records: Callable[[], Iterable[str]]) -> Iterator[str]:
        yield '{"info": {}'
        for array_name in ("images", "annotations", "errors"):
            chunks = _generate_array_chunks(read_records(), array_name)
            if (first_chunk := next(chunks, "")) or array_name != "errors":
                yield f', "{array_name}": [{first_chunk}'
                yield from (f", {chunk}" for chunk in chunks)
                yield "]"
        categories = [
            {"id": category_id, "name": prompt_name or "object"}
            for category_id, prompt_name in enumerate(self.prompt_names, start=1)
        ]
        yield f', "categories": {json.dumps(categories)}}}\n'


def _generate_array_chunks(records: Iterable[str], array_name: str) -> Iterator[str]:
    """Yield each COCO record's entries of the array `array_name`, with their IDs, as comma-separated JSON."""
    entry_count = image_id = 0
    for record in map(json.loads, records):
        image_id += "images" in record
        image_field = {"image_id": image_id} if array_name == "annotations" else {}
        if entries := record.get(array_name):
            numbered_entries = enumerate(entries, start=entry_count + 1)
            yield json.dumps([{"id": entry_id, **image_field, **entry} for entry_id, entry in numbered_entries])[1:-1]
            entry_count += len(entries)


def _generate_annotations(result: Result) -> Iterator[dict[str, Any]]:
    """Yield a COCO annotation for each object. A point becomes an empty box with one keypoint."""
    row = result_to_json("", result)
    boxes = row["xyxy"] if result.has_boxes else [(x, y, x, y) for x, y in row["points"]]
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        width, height = round(x2 - x1, 2), round(y2 - y1, 2)
        annotation = {
            "iscrowd": 0,
            "bbox": [x1, y1, width, height],
            "score": row["confidence"][index],
            "area": round(width * height, 2),
        }
        if result.masks is not None:
            annotation |= {"segmentation": row["masks"][index], "area": result.masks[index].area}
        if not result.has_boxes:
            annotation |= {"keypoints": [x1, y1, 2], "num_keypoints": 1}
        yield annotation


FORMATS: dict[str, type[OutputFormat]] = {
    "text": _TextFormat,
    "jsonl": _JsonLinesFormat,
    "csv": _CsvFormat,
    "coco": _CocoFormat,
}
