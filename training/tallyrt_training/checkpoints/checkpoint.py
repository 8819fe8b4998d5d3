"""Checkpoints: safetensors with the config and a format version in the metadata."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tallyrt.errors import CheckpointError, format_exception_message
from tallyrt.utils.files import write_atomically
from tallyrt_training.gaunet.config import GauNetConfig
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.config import GeCoConfig
from tallyrt_training.geco.model import GeCo, Head

from .hub import StateDict, load_frozen_weights

FORMAT_VERSION = 2
SHIPPED_PATHS = {
    name: Path(__file__).parents[1] / "weights" / f"{name}.safetensors" for name in ("geco-tiny", "gaunet-resnet50")
}
_FROZEN_PREFIXES = ("backbone.", "refiner.")


@dataclass
class Checkpoint:
    """A model's config and weights, with `notes` on its training.

    For GauNet, `tensors` is the whole state dict. For GeCo it is the head, and any frozen component (backbone or
    refiner) that is not to be loaded from the model hub.
    """

    config: GeCoConfig | GauNetConfig
    tensors: StateDict
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_head(cls, config: GeCoConfig, head: Head, **notes: Any) -> Checkpoint:
        """Return a checkpoint that holds only `head`, on the CPU."""
        state = head.state_dict(prefix="head.")
        return cls(config, {name: tensor.detach().cpu() for name, tensor in state.items()}, notes)

    @classmethod
    def create_untrained(cls, config: GeCoConfig | GauNetConfig, seed: int = 0) -> Checkpoint:
        """Return a checkpoint that is randomly initialized from `seed`. The global generator is left unchanged."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if isinstance(config, GauNetConfig):
                return cls(config, GauNet(config).state_dict())
            return cls.from_head(config, Head(config))

    @classmethod
    def load(cls, path: str | Path) -> Checkpoint:
        """Read a checkpoint. Raises `CheckpointError` if it is unreadable, of a newer format, or inconsistent."""
        try:
            with safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {})["tallyrt"])
                if metadata["format_version"] > FORMAT_VERSION:
                    raise CheckpointError(f"{path} has format {metadata['format_version']}: upgrade tallyrt to read it")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            config_type = GauNetConfig if "network" in metadata["config"] else GeCoConfig
            checkpoint = cls(config_type.from_json(metadata["config"]), tensors, metadata["notes"])
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the checkpoint {path}: {format_exception_message(error)}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} is not a tallyrt checkpoint: its metadata has no valid config") from error
        checkpoint.validate_tensors(str(path))
        return checkpoint

    def save(self, path: str | Path) -> None:
        """Write the checkpoint to `path` atomically."""
        metadata = {"format_version": FORMAT_VERSION, "config": self.config.to_json(), "notes": self.notes}
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        with write_atomically(path) as temporary_path:
            temporary_path.touch()
            mode = temporary_path.stat().st_mode
            save_file(tensors, temporary_path, {"tallyrt": json.dumps(metadata)})
            temporary_path.chmod(mode)  # safetensors creates a file that only its owner can read

    def compute_digest(self) -> str:
        """Return the SHA-256 of the weights. Those from the model hub are represented by their revision."""
        config = self.config
        digest = hashlib.sha256((config.hub_revision if isinstance(config, GeCoConfig) else config.network).encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].detach().float().contiguous().numpy().data)
        return digest.hexdigest()

    def extract_frozen_components(self) -> Checkpoint:
        """Return a checkpoint with only the tensors of GeCo's backbone and refiner, which may be none."""
        return Checkpoint(
            self.config, {name: tensor for name, tensor in self.tensors.items() if name.startswith(_FROZEN_PREFIXES)}
        )

    def build_empty_model(self) -> GeCo | GauNet:
        """Return the model on the meta device, with no weights."""
        with torch.device("meta"):
            return GauNet(self.config) if isinstance(self.config, GauNetConfig) else GeCo(self.config)

    def _get_hub_prefixes(self) -> tuple[str, ...]:
        """Return the prefixes of the frozen components that must be loaded from the model hub."""
        if isinstance(self.config, GauNetConfig):
            return ()
        return tuple(prefix for prefix in _FROZEN_PREFIXES if not any(name.startswith(prefix) for name in self.tensors))

    def validate_tensors(self, source: str) -> None:
        """Raise a `CheckpointError` that names `source` unless the tensors' names and shapes match the config."""
        hub_prefixes = self._get_hub_prefixes()
        model_state = self.build_empty_model().state_dict()
        expected = {name: tensor for name, tensor in model_state.items() if not name.startswith(hub_prefixes)}
        common_names = expected.keys() & self.tensors.keys()
        for problem, names in (
            ("missing", expected.keys() - common_names),
            ("unexpected", self.tensors.keys() - common_names),
            ("of the wrong shape", {name for name in common_names if expected[name].shape != self.tensors[name].shape}),
        ):
            if names:
                raise CheckpointError(
                    f"{source} does not match {self.config.name}: "
                    f"{len(names)} tensor(s) {problem}, such as {min(names)}"
                )

    def build_model(self) -> Any:
        """Return the complete `GeCo` or `GauNet` in fp32, ready for inference. It may download frozen weights."""
        model, config = self.build_empty_model(), self.config
        hub_tensors = load_frozen_weights(config) if isinstance(config, GeCoConfig) and self._get_hub_prefixes() else {}
        tensors = hub_tensors | self.tensors
        state = {name: tensors[name].to(placeholder.dtype) for name, placeholder in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        return model.eval().requires_grad_(False)
