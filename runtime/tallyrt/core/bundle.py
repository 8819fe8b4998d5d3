"""The bundle: a relocatable directory of ONNX stages with a manifest."""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tallyrt.errors import BundleError, format_exception_message
from tallyrt.utils.files import get_cache_directory

from .settings import GauNetSettings, GeCoSettings, parse_settings

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
CHECKPOINT_NAME = "checkpoint.safetensors"
ENGINE_CACHE_NAME = "engine-cache"


@dataclass
class Bundle:
    """An exported model. `stages` maps a stage and a variant to a file name; `files` has each file's fingerprint.

    `forms` has, by back end and shape of Gaussian layer, the milliseconds that each form took at export.
    """

    path: Path
    model: str
    weights_hash: str
    settings: GeCoSettings | GauNetSettings
    stages: dict[str, dict[str, str]]
    files: dict[str, dict[str, Any]]
    verification: list[dict[str, Any]] = field(default_factory=list)
    forms: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        """Read the manifest and verify every file that the runtime will load. Raises `BundleError` on failure."""
        bundle = cls.read_manifest(path)
        for name in bundle.files.keys() - {CHECKPOINT_NAME}:
            bundle.verify_file(name)
        return bundle

    @classmethod
    def read_manifest(cls, path: str | os.PathLike[str]) -> Bundle:
        """Read the manifest as `open` does, but verify no other file."""
        path = Path(path).absolute()
        if not (path / MANIFEST_NAME).is_file():
            raise BundleError(f"{path} is not a bundle: it has no {MANIFEST_NAME} (`tallyrt export` makes one)")
        try:
            fields = json.loads((path / MANIFEST_NAME).read_bytes())
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise BundleError(f"{path} has bundle format {version}: upgrade tallyrt to read it")
            checksum = fields.pop("checksum")
            if checksum != compute_json_checksum(fields):
                raise ValueError("its content does not match its checksum")
            return cls(path, **{**fields, "settings": parse_settings(fields["settings"])})
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise BundleError(f"{path / MANIFEST_NAME} is damaged: {format_exception_message(error)}") from error

    @property
    def supports_exemplars(self) -> bool:
        """Whether the model takes exemplar boxes."""
        return "prototypes" in self.stages

    @property
    def supports_zero_shot(self) -> bool:
        """Whether the model can choose what to count by itself."""
        return "zero_shot" in self.stages

    @property
    def produces_density(self) -> bool:
        """Whether the model gives a density map and points, instead of boxes and masks."""
        return isinstance(self.settings, GauNetSettings)

    def verify_file(self, name: str) -> Path:
        """Return the path of the file `name`. Raises `BundleError` unless it matches its fingerprint."""
        file = self.path / name
        try:
            if compute_file_fingerprint(file) != self.files[name]:
                raise BundleError(f"{file} is damaged: its size or checksum differs from the manifest's")
        except OSError as error:
            raise BundleError(f"the bundle's file {file} cannot be read: {format_exception_message(error)}") from error
        return file

    def get_graph_path(self, stage: str, *preferred: str) -> Path:
        """Return a stage's ONNX file: its first `preferred` variant, or else "fp32", which has the custom nodes."""
        variants = self.stages[stage]
        return self.path / next(variants[name] for name in (*preferred, "fp32") if name in variants)

    def get_graph_fingerprints(self, graph: Path) -> list[dict[str, Any]]:
        """Return the fingerprints of the file `graph` and of its external weights file, if any."""
        return [entry for name, entry in self.files.items() if name.startswith(graph.name)]

    def has_variant(self, variant: str) -> bool:
        """Return whether any stage has a graph of `variant`, such as "fp16"."""
        return any(variant in variants for variants in self.stages.values())

    @property
    def has_manifest(self) -> bool:
        """Whether its export is complete. Until then, nothing is cached for it."""
        return (self.path / MANIFEST_NAME).exists()

    def get_cache_directories(self) -> list[Path]:
        """Return the directories to search for machine-specific files.

        New files go in the first, which is inside the bundle if that is writable.
        """
        bundle_cache = self.path / ENGINE_CACHE_NAME
        is_writable = os.access(bundle_cache if bundle_cache.exists() else self.path, os.W_OK)
        return (
            [bundle_cache]
            if is_writable
            else [get_cache_directory() / ENGINE_CACHE_NAME / self.weights_hash[:16], bundle_cache]
        )

    def is_verified(self, backend: str, precision: str) -> bool:
        """Return whether the export compared `backend` in `precision` with PyTorch, and it passed."""
        return any(
            (record["backend"], record["precision"], record["passed"]) == (backend, precision, True)
            for record in self.verification
        )

    def write_manifest(self) -> None:
        """Write the manifest, with the format version and a checksum of its fields."""
        fields = {name: value for name, value in asdict(self).items() if name != "path"}
        manifest = {"format_version": FORMAT_VERSION, "checksum": compute_json_checksum(fields), **fields}
        (self.path / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def compute_file_fingerprint(file: Path) -> dict[str, Any]:
    """Return the size and CRC-32 of `file`.

    CRC-32 detects corruption, and is fast enough for gigabytes at every load. It does not detect tampering.
    """
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": f"{checksum:08x}"}


def compute_json_checksum(fields: Any) -> str:
    """Return the CRC-32 of `fields` as JSON with sorted keys, in hexadecimal."""
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
