"""`tallyrt export` and `tallyrt profile`."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from tallyrt.cli.common import add_box_option, add_device_option, add_model_options


def register(subparsers: Any) -> None:
    """Add both commands to the `tallyrt` parser."""
    export = subparsers.add_parser("export", help="turn a checkpoint into a verified bundle")
    export.set_defaults(run=_run_export, extra="export")
    export.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="geco-tiny, gaunet-resnet50, a .safetensors checkpoint, or GeCo.pth"
    )
    export.add_argument("--out", metavar="BUNDLE", help="default: bundles/geco or bundles/gaunet")
    export.add_argument(
        "--sample", type=Path, metavar="DIR", help="then count a sample image, and save its overlay in DIR"
    )
    export.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16", "int8"),
        default="auto",
        help="auto (default) tries bf16, and int8 for a shipped model, where this CPU has them; any other must match",
    )
    export.add_argument(
        "--calibrate", nargs="+", metavar="SOURCE", help="for int8: calibration images, like those to be counted"
    )
    add_device_option(export)
    export.add_argument("--untrained", action="store_true", help="export a preset with random weights, only to time it")

    profile = subparsers.add_parser("profile", help="time each stage against eager PyTorch")
    profile.set_defaults(run=_run_profile, extra="export")
    add_model_options(profile)
    profile.add_argument("--image", metavar="FILE", help="an image to use instead of the sample scene")
    add_box_option(profile)
    profile.add_argument(
        "--runs", type=int, help="timed runs for the bundle and each baseline (default: 3 to 30, for about 20 seconds)"
    )
    profile.add_argument(
        "--also", nargs="+", choices=("tuned", "onnx"), default=(), help="more baselines: torch.compile, a plain export"
    )
    profile.add_argument("--format", choices=("text", "json"), default="text")


def _run_export(options: Namespace) -> None:
    from tallyrt.backends.registry import list_automatic_backends
    from tallyrt.loading import load
    from tallyrt_training.checkpoints.resolve import open_checkpoint

    from .export import export_bundle
    from .sample_overlay import write_sample_overlay

    checkpoint = open_checkpoint(options.checkpoint, options.untrained)
    default_name = "gaunet" if checkpoint.config.settings.protocol == "density" else "geco"
    output_directory = options.out or f"bundles/{default_name}"
    bundle = export_bundle(checkpoint, output_directory, options.precision, options.calibrate)
    for record in bundle.verification:
        print(_format_verification_record(record))
    print(f"exported {bundle.model} to {output_directory}")
    if not (list_automatic_backends(on_gpu=True) or options.sample or options.device is not None):
        return
    # On a GPU, loading builds the engines and checks them.
    counter = load(bundle.path, precision="fp32" if options.precision == "fp32" else "auto", device=options.device)
    if counter.on_gpu:
        print(f"{counter.backend} in {counter.precision} matches the CPU")
    if options.sample:
        result, overlay_path = write_sample_overlay(counter, options.sample)
        print(f"counted {round(result.count, 1)} in the sample image\npicture: {overlay_path}")


def _format_verification_record(record: dict[str, Any]) -> str:
    label = f"{record['backend']} in {record['precision']}"
    if not record["passed"]:
        return f"{label} differs from PyTorch, so the runtime will not pick it: {'; '.join(record['faults'])}"
    counts = (
        f"{name} {round(image['bundle_count'], 2)} (PyTorch {round(image['pytorch_count'], 2)})"
        for name, image in record["images"].items()
    )
    return f"{label} matches PyTorch. Counts: {', '.join(counts)}"


def _run_profile(options: Namespace) -> None:
    from importlib import import_module

    from .profiling.profile import format_report, profile_bundle

    import_module(".backends.torch_eager", __package__)  # if the extra is missing, fail before anything is timed
    profile_options = {
        name: getattr(options, name) for name in ("backend", "precision", "threads", "device", "refine", "runs", "also")
    }
    report = profile_bundle(options.model, options.image, options.box, **profile_options)
    print(json.dumps(report, indent=2) if options.format == "json" else format_report(report))
