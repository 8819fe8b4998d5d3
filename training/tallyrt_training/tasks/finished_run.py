"""Protects the checkpoint of a finished run from being replaced."""

from __future__ import annotations

import os
from pathlib import Path

from tallyrt.errors import CheckpointError
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.engine.trainer import Trainer


def needs_checkpoint(trainer: Trainer, checkpoint_path: Path) -> bool:
    """Return whether the run has yet to write `checkpoint_path`. Call it on rank 0, before `trainer.run`.

    Raises `CheckpointError` if the file exists, unless `trainer` resumed the finished run that wrote it.
    """
    if not (trainer.step and trainer.step == trainer.total_steps and os.path.lexists(checkpoint_path)):
        _check_absent(checkpoint_path)
        return True
    trainer.check_recipe(Checkpoint.load(checkpoint_path).notes.get("recipe", {}))
    return False


def save_new_checkpoint(checkpoint: Checkpoint, checkpoint_path: Path) -> None:
    """Save `checkpoint`. Raises `CheckpointError` if another process has created `checkpoint_path` during the run."""
    _check_absent(checkpoint_path)
    checkpoint.save(checkpoint_path)


def _check_absent(checkpoint_path: Path) -> None:
    if os.path.lexists(checkpoint_path):
        raise CheckpointError(
            f"{checkpoint_path} exists, and training never replaces a checkpoint: "
            "move it, or choose a new output directory"
        )
