"""Resolution of a model name or a path to a checkpoint."""

from __future__ import annotations

from pathlib import Path

from tallyrt.errors import CheckpointError

from .checkpoint import SHIPPED_PATHS, Checkpoint
from .presets import PRESETS
from .upstream import import_upstream_checkpoint


def open_checkpoint(source: str, untrained: bool = False) -> Checkpoint:
    """Load `source`: a shipped model's name, a tallyrt `.safetensors` file, or the GeCo authors' PyTorch file.

    With `untrained`, `source` names a preset, and the weights are random. Raises `CheckpointError`.
    """
    if untrained:
        if source not in PRESETS:
            raise CheckpointError(
                f"an untrained export needs a preset, not {source!r}; choose from: {', '.join(PRESETS)}"
            )
        return Checkpoint.create_untrained(PRESETS[source])
    path = SHIPPED_PATHS.get(source, Path(source))
    if source in PRESETS and not path.is_file():
        raise CheckpointError(
            f"no trained {source} is shipped: pass a checkpoint's path, or export it with --untrained to benchmark it"
        )
    if not path.is_file():
        raise CheckpointError(f"{source} is neither a file nor a shipped model ({', '.join(SHIPPED_PATHS)})")
    return Checkpoint.load(path) if path.suffix == ".safetensors" else import_upstream_checkpoint(path)
