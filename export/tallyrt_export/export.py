"""From a checkpoint to a verified bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tqdm import tqdm

from tallyrt.backends.cpu_features import cpu_has_bf16, cpu_has_vnni
from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle, compute_file_fingerprint
from tallyrt.errors import BackendError, ExportError
from tallyrt.loading import open_counter
from tallyrt.streaming.sources import Sources
from tallyrt.verification import comparison
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint

from .atomic_directory import replace_directory_atomically
from .backends.torch_eager import create_reference_counter
from .graph import bf16, gaussian_lowering
from .graph.int8.calibration import load_calibration_images
from .graph.int8.variant import write_int8_variant
from .graph.trace import write_graph
from .stages import get_stages


def export_bundle(
    checkpoint: Checkpoint, output_directory: str | Path, precision: str = "auto", calibration: Sources | None = None
) -> Bundle:
    """Write a bundle, which replaces `output_directory` only after its outputs have matched PyTorch's.

    Args:
        checkpoint: The weights to export.
        output_directory: A new or empty directory, or an earlier bundle.
        precision: "auto", "fp32", "bf16" or "int8". fp32 must always match, and so must the precision named here.
            The runtime selects any other precision only if it matched.
        calibration: For int8, images like those to be counted.

    Raises:
        ExportError: An argument is invalid, the directory cannot be replaced, or a required precision does not match.
    """
    precisions = _select_precisions(checkpoint, precision)
    if calibration is not None and precision != "int8":
        raise ExportError(f"calibration images are for int8, so precision must be 'int8', got {precision!r}")
    images = load_calibration_images(checkpoint.config.settings, calibration) if "int8" in precisions else []
    with replace_directory_atomically(Path(output_directory)) as directory:
        model, config = checkpoint.build_model(), checkpoint.config
        stages, stage_files = get_stages(model), {}
        with tqdm(total=len(stages) + 1 + len(precisions), unit="step", disable=None) as progress:
            for name in stages:
                progress.set_description(f"exporting the {name}")
                stage_files[name] = write_graph(model, name, directory)
                progress.update()
            checkpoint.save(directory / CHECKPOINT_NAME)
            bundle = Bundle(directory, config.name, checkpoint.compute_digest(), config.settings, stage_files, {})
            if "density" in stages:
                progress.set_description("timing the Gaussian layers' forms")
                gaussian_lowering.write_lowered_variants(bundle, "density", "bf16" if "bf16" in precisions else "fp32")
                if precision != "fp32":
                    bf16.write_bf16_variant(bundle, "density")
            if images:
                progress.set_description("calibrating int8")
                write_int8_variant(bundle, images)
            bundle.files = {path.name: compute_file_fingerprint(path) for path in sorted(directory.iterdir())}

            progress.set_description("running the PyTorch reference")
            expected = comparison.collect_reference_outputs(create_reference_counter(bundle, model))
            progress.update()
            del model
            for candidate in precisions:
                progress.set_description(f"verifying {candidate}")
                _verify_backend(bundle, "openvino", candidate, expected, required=candidate in ("fp32", precision))
                progress.update()
            if "onnxruntime" in bundle.forms:  # it has a graph of its own
                _verify_backend(bundle, "onnxruntime", "fp32", expected, required=True)
        bundle.write_manifest()
    bundle.path = Path(output_directory).absolute()
    return bundle


def _select_precisions(checkpoint: Checkpoint, requested: str) -> list[str]:
    """Return the precisions to verify. "auto" adds int8 only for shipped weights, whose int8 error was measured."""
    if requested not in ("auto", "fp32", "bf16", "int8"):
        raise ExportError(f"unknown precision {requested!r}; choose from: auto, fp32, bf16, int8")
    if requested == "bf16" and not cpu_has_bf16():
        raise ExportError("bf16 cannot be verified on this CPU, which has no bf16 instructions")
    if requested == "int8" and not cpu_has_vnni():
        raise ExportError("int8 cannot be verified on this CPU, which has no VNNI instructions")
    precisions = ["fp32"]
    if requested != "fp32" and cpu_has_bf16():
        precisions.append("bf16")
    if requested == "int8" or (requested == "auto" and cpu_has_vnni() and _is_shipped_checkpoint(checkpoint)):
        precisions.append("int8")
    return precisions


def _is_shipped_checkpoint(checkpoint: Checkpoint) -> bool:
    path = SHIPPED_PATHS.get(checkpoint.config.name)
    return path is not None and Checkpoint.load(path).compute_digest() == checkpoint.compute_digest()


def _verify_backend(bundle: Bundle, backend: str, precision: str, expected: dict[str, Any], required: bool) -> None:
    """Compare a back end's outputs with `expected` and record the result in `bundle`. If `required`, it must pass."""
    try:
        record = comparison.compare_outputs(open_counter(bundle, backend, precision), expected)
    except BackendError as error:
        record = {"backend": backend, "precision": precision, "passed": False, "faults": [str(error)]}
    if required and not record["passed"]:
        raise ExportError(f"the bundle on {backend} in {precision} differs from PyTorch: {'; '.join(record['faults'])}")
    bundle.verification.append(record)
