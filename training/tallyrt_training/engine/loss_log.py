"""A run's losses, as JSON Lines and as a plot."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from tallyrt.outputs.paths import check_overwrite_allowed, has_signature
from tallyrt.utils.files import write_atomically

LOG_NAME, PLOT_NAME = "log.jsonl", "loss.png"
_LOG_HEADER_PATTERN = rb'\A\{"step": \d+, "loss": [^,}]+\}'
_PLOT_SIGNATURE = "tallyrt loss plot"


def check_loss_files(output_directory: Path, allow_unsigned_plot: bool) -> None:
    """Raise `Error` if `record_loss` would replace a file that it did not write.

    `allow_unsigned_plot` is for the run of an earlier release, whose plot has only Matplotlib's signature.
    """
    plot_pattern = _PLOT_SIGNATURE.encode() + (b"|Matplotlib" if allow_unsigned_plot else b"")
    for name, pattern, file_type in ((LOG_NAME, _LOG_HEADER_PATTERN, "loss log"), (PLOT_NAME, plot_pattern, "plot")):
        check_overwrite_allowed(output_directory / name, partial(has_signature, pattern=pattern), file_type)


def record_loss(output_directory: Path, step: int, loss: float, milestones: tuple[int, ...]) -> None:
    """Append `loss` to `log.jsonl` in `output_directory`, and plot the log as `loss.png`.

    Entries at or after `step` predate a resume, and are dropped, as are malformed ones. The plot marks `milestones`,
    the steps at which the loss function changes.
    """
    log_path = output_directory / LOG_NAME
    entries = []
    for line in log_path.read_text().splitlines() if log_path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            if (entry := json.loads(line))["step"] < step:
                entries.append(entry)
    entries.append({"step": step, "loss": loss})
    with write_atomically(log_path) as temporary_path:
        temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="mean loss")
    axes.plot([entry["step"] for entry in entries], [entry["loss"] for entry in entries], marker=".")
    for milestone in milestones:
        if 0 < milestone < step:
            axes.axvline(milestone, color="gray", linestyle=":")
    with write_atomically(output_directory / PLOT_NAME) as temporary_path:
        figure.savefig(temporary_path, format="png", metadata={"Software": _PLOT_SIGNATURE})
