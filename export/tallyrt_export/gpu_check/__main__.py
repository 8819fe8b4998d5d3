"""Check and time the kernels, the buffers, streams and graphs, and each GPU back end that is installed."""

from __future__ import annotations

import argparse
import json
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .executor import check_executor
from .kernels import check_kernels
from .models import MODELS, check_models
from .variants import BACKENDS


def main() -> int:
    """Run the parts that the command line names, write the report, and return the exit status."""
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("report", type=Path, help="the JSON file to write")
    parser.add_argument("parts", nargs="*", help=f"any of: kernels, executor, {', '.join(MODELS)} (default: all)")
    parser.add_argument(
        "--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="for the models (default: all installed)"
    )
    options, part_names = parser.parse_args(), ["kernels", "executor", *MODELS]
    if unknown := set(options.parts) - set(part_names):
        parser.error(f"unknown part {min(unknown)!r}; choose from: {', '.join(part_names)}")
    if not torch.cuda.is_available():
        parser.exit(1, "gpu-check: PyTorch sees no CUDA device\n")
    parts = options.parts or part_names
    checks: dict[str, Callable[[], dict[str, Any]]] = {"kernels": check_kernels, "executor": check_executor}
    checks = {name: check for name, check in checks.items() if name in parts}
    if models := [name for name in MODELS if name in parts]:
        checks["models"] = partial(check_models, models, options.backends)

    report: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    report |= {name: {"passed": False, "error": "not reached"} for name in checks}
    for name, check in checks.items():
        try:
            report[name] = check()
        except Exception:  # one failure must not hide the other parts' results
            report[name] = {"passed": False, "error": traceback.format_exc()}
        options.report.write_text(json.dumps(report, indent=2) + "\n")  # so that an interrupted run leaves its figures
        print(name, json.dumps(report[name], indent=1), flush=True)
    return 0 if all(report[name]["passed"] for name in checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
