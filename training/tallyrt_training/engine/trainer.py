"""The training loop of every model, with a moving average of the weights, a loss log and resumption."""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from tallyrt.errors import CheckpointError, DataError, format_exception_message
from tallyrt.utils.files import write_atomically

from . import distributed
from .loss_log import LOG_NAME, PLOT_NAME, check_loss_files, record_loss
from .muon import Muon
from .recipe import GauNetRecipe, GeCoRecipe

ParamGroup = dict[str, Any]

_MAX_SAVE_INTERVAL = 250  # steps
_MAX_GRADIENT_NORM = 0.1


def autocast_bf16(device: torch.device) -> torch.autocast:
    """Return a context in which matrix products use bf16, if `device` has native instructions for it."""
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16)


def build_optimizers(parameters: Iterable[tuple[Tensor, float, bool]], weight_decay: float) -> dict[str, Optimizer]:
    """Enable the gradients of `parameters`, and return their optimizers by their keys in the resume file.

    Each item of `parameters` is (parameter, peak learning rate, whether it is a hidden layer's matrix). Muon updates
    the hidden matrices, with `weight_decay`. AdamW updates the others, with none.
    """
    matrices_by_lr: dict[float, list[Tensor]] = defaultdict(list)
    others_by_lr: dict[float, list[Tensor]] = defaultdict(list)
    for parameter, peak_lr, is_hidden_matrix in parameters:
        (matrices_by_lr if is_hidden_matrix else others_by_lr)[peak_lr].append(parameter.requires_grad_(True))
    muon_groups = [{"params": group, "lr": lr, "weight_decay": weight_decay} for lr, group in matrices_by_lr.items()]
    adamw_groups = [{"params": group, "lr": lr, "weight_decay": 0.0} for lr, group in others_by_lr.items()]
    return {"muon": Muon(muon_groups), "optimiser": torch.optim.AdamW(adamw_groups, betas=(0.9, 0.98), fused=True)}


class Trainer(ABC):
    """Trains `network` for `total_steps`, and resumes from `resume.pt` if `output_directory` has one.

    Each step is seeded by its index and the worker's rank, so a resumed run ends with the weights of an uninterrupted
    one. `run_identity` describes the model and the data. If it or `recipe` differs from the resumed run's, or the
    directory has a log but no resume file, the constructor raises `CheckpointError`. The learning rates of `optimizers`
    are the peak rates.
    """

    milestones: tuple[int, ...] = ()
    """Steps at which to save, in addition to the regular interval."""

    def __init__(
        self,
        network: nn.Module,
        optimizers: dict[str, Optimizer],
        run_identity: str,
        recipe: GeCoRecipe | GauNetRecipe,
        total_steps: int,
        output_directory: Path,
    ) -> None:
        self.network, self.run_identity, self.seed, self.total_steps = network, run_identity, recipe.seed, total_steps
        self._recipe_values = asdict(recipe)
        self.output_directory, self.resume_path = output_directory, output_directory / "resume.pt"
        self._save_interval = min(_MAX_SAVE_INTERVAL, max(total_steps // 20, 10))
        self.device = next(network.parameters()).device
        # The average spans at most a tenth of the run, or a short run would end near its initial weights.
        ema_decay = min(0.997, 1 - 10 / max(total_steps, 10))
        self.ema_model: Any = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(ema_decay))
        self.optimizers = list(optimizers.values())
        self._peak_lrs = [group["lr"] for group in self._get_param_groups()]
        self._saved_components: dict[str, Any] = {"head": network, "average": self.ema_model, **optimizers}
        self.step = 0
        self._saved_loss: float | None = None
        if distributed.get_rank() == 0:
            self._open_output_directory()

    @abstractmethod
    def initialize_weights(self) -> None:
        """Prepare the network for step 0. It is called on rank 0 only, and not when the run resumes."""

    @abstractmethod
    def get_lr_factor(self) -> float:
        """Return the current step's learning rate as a fraction of the peak."""

    @abstractmethod
    def compute_losses(self, rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield the current step's losses. Each is backpropagated before the next is requested."""

    def check_recipe(self, recorded_values: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` unless the recipe's fields equal the `recorded_values` of the directory's run."""
        differences = [
            f"--{name.replace('_', '-')} {recorded_values.get(name)}, not {value}"
            for name, value in self._recipe_values.items()
            if recorded_values.get(name) != value
        ]
        if differences:
            raise CheckpointError(
                f"{self.output_directory} holds a run with other settings ({'; '.join(differences)}): "
                "use those, or choose a new output directory"
            )

    def run(self) -> None:
        """Train for the remaining steps. Raises `DataError` if the loss is not finite."""
        is_rank_zero = distributed.get_rank() == 0
        if is_rank_zero and self.step == 0:
            self.initialize_weights()
        if self._saved_loss is not None:  # the earlier run may have stopped between its state and its log
            record_loss(self.output_directory, self.step, self._saved_loss, self.milestones)
        if rank_zero_state := distributed.broadcast_from_rank_zero(self._serialize_state, self.device):
            self._load_state(io.BytesIO(rank_zero_state))
        remaining_steps = range(self.step, self.total_steps)
        progress_bar = tqdm(
            remaining_steps, "training", self.total_steps, initial=self.step, disable=None if is_rank_zero else True
        )
        recent_losses = []
        for _ in progress_bar:
            recent_losses.append(self._run_step())
            should_save = self.step % self._save_interval == 0 or self.step in (*self.milestones, self.total_steps)
            if is_rank_zero and should_save:
                self._saved_loss = float(np.mean(recent_losses))
                with write_atomically(self.resume_path) as temporary_path:
                    temporary_path.write_bytes(self._serialize_state())
                record_loss(self.output_directory, self.step, self._saved_loss, self.milestones)
                progress_bar.set_postfix(loss=self._saved_loss)
                recent_losses = []

    def _open_output_directory(self) -> None:
        """Load the resume file, if there is one. Raise `Error` if the run would replace a file that is not its own."""
        if os.path.lexists(self.resume_path):
            self._load_state(self.resume_path)
            check_loss_files(self.output_directory, allow_unsigned_plot=self._saved_loss is None)
            return
        for path in (self.output_directory / LOG_NAME, self.output_directory / PLOT_NAME):
            if os.path.lexists(path):
                raise CheckpointError(
                    f"{path} exists, and there is no {self.resume_path.name} to resume from: "
                    "choose a new output directory"
                )

    def _get_param_groups(self) -> list[ParamGroup]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _run_step(self) -> float:
        """Update the weights once, and return the mean loss over all workers."""
        param_groups = self._get_param_groups()
        for group, peak_lr in zip(param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * self.get_lr_factor()
        loss_values = []
        for loss in self.compute_losses(np.random.default_rng([self.seed, self.step, distributed.get_rank()])):
            loss.backward()
            loss_values.append(loss.item())
        parameters = [parameter for group in param_groups for parameter in group["params"]]
        mean_loss = distributed.average_gradients(parameters, float(np.mean(loss_values)))
        if not np.isfinite(mean_loss):
            raise DataError(
                f"the loss is not finite ({mean_loss}) at step {self.step}: lower --learning-rate, with a new --out"
            )
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.ema_model.update_parameters(self.network)
        self.step += 1
        return mean_loss

    def _serialize_state(self) -> bytes:
        state = {name: component.state_dict() for name, component in self._saved_components.items()}
        buffer = io.BytesIO()
        state |= {"step": self.step, "loss": self._saved_loss, "identity": self.run_identity}
        torch.save({**state, "recipe": self._recipe_values}, buffer)
        return buffer.getvalue()

    def _load_state(self, source: Path | io.BytesIO) -> None:
        try:
            state = torch.load(source, self.device, weights_only=True)
        except Exception as error:  # a corrupt file can make the unpickler raise almost any exception
            raise CheckpointError(
                f"cannot resume from {self.resume_path}: {format_exception_message(error)}"
            ) from error
        if not isinstance(state, dict) or state.get("identity") != self.run_identity:
            raise CheckpointError(
                f"{self.output_directory} holds a run of another preset, data set or seed: "
                "choose a new output directory"
            )
        self.check_recipe(state.get("recipe", self._recipe_values))  # earlier releases saved no recipe and no loss
        self.step, self._saved_loss = state["step"], state.get("loss")
        if self.step > self.total_steps:
            raise CheckpointError(
                f"{self.output_directory} holds a run at step {self.step}, which is beyond {self.total_steps} steps: "
                "choose a new output directory"
            )
        for name, component in self._saved_components.items():
            component.load_state_dict(state[name])
