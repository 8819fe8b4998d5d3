"""Downloads of pretrained weights from the model hub, and conversion of SAM's parameter names to tallyrt's."""

from __future__ import annotations

import logging
import re
import time

import torch
from safetensors.torch import load_file
from torch import Tensor

from tallyrt.errors import CheckpointError, format_exception_message
from tallyrt_training.geco.config import GeCoConfig

StateDict = dict[str, Tensor]
RenameRules = tuple[tuple[str, str], ...]

_WEIGHTS_FILE = "model.safetensors"
_RETRY_DELAYS = (1, 4, 16)  # seconds
_MAX_TIMEOUT = (2**31 - 1) // 1000  # seconds; epoll takes milliseconds as a C int

SAM_RENAMES: RenameRules = (
    (r"^mask_decoder\.transformer\.layers\.0\.", "refiner.first."),
    (r"^mask_decoder\.transformer\.layers\.1\.", "refiner.second."),
    (r"^mask_decoder\.(transformer\.)?", "refiner."),
    (r"\.mlp\.lin1\.", ".mlp.layers.0."),
    (r"\.mlp\.lin2\.", ".mlp.layers.1."),
    (r"\.patch_embed\.proj(ection)?\.", ".patch_embed."),
)
"""Rules for the parameter names that the hub and the segment-anything package have in common."""

_HUB_RENAMES: RenameRules = (
    (r"^vision_encoder\.(backbone\.)?", "backbone."),
    (r"^backbone\.layers\.", "backbone.blocks."),
    (r"^(mask_decoder\.)?(conv_s\d|no_memory_embedding)", r"backbone.\2"),
    (r"\.neck\.convs\.", ".neck."),
    (r"\.neck\.conv1\.", ".neck.0."),
    (r"\.neck\.layer_norm1\.", ".neck.1."),
    (r"\.neck\.conv2\.", ".neck.2."),
    (r"\.neck\.layer_norm2\.", ".neck.3."),
    (r"\.upscale_conv1\.", ".output_upscaling.0."),
    (r"\.upscale_layer_norm\.", ".output_upscaling.1."),
    (r"\.upscale_conv2\.", ".output_upscaling.3."),
    (r"\.layer_norm", ".norm"),
    (r"\.o_proj\.", ".out_proj."),
    (r"(_head|_mlps\.\d)\.layers\.0\.", r"\1.layers.1."),
    (r"(_head|_mlps\.\d)\.proj_out\.", r"\1.layers.2."),
    (r"\.proj_in\.", ".layers.0."),
    (r"\.proj_out\.", ".layers.1."),
    (r"^shared_image_embedding\.positional_embedding", "refiner.positions.frequencies"),
    (r"^prompt_encoder\.", "refiner."),
    *SAM_RENAMES,
)


def rename_parameter(name: str, renames: RenameRules) -> str:
    """Return `name` after applying each (regular expression, replacement) pair of `renames` in order."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def join_point_embeddings(state: StateDict) -> StateDict:
    """Return `state` with SAM's four point embeddings concatenated into one table, as SAM 2 stores them."""
    names = [f"refiner.point_embed.{index}.weight" for index in range(4)]
    if not all(name in state for name in names):
        return state
    other_tensors = {name: tensor for name, tensor in state.items() if name not in names}
    return {**other_tensors, "refiner.point_embed.weight": torch.cat([state[name] for name in names])}


def load_frozen_weights(config: GeCoConfig) -> StateDict:
    """Load the backbone and the refiner of `config` from the hub. The result includes tensors that GeCo ignores."""
    return convert_hub_state(load_hub_weights(config.hub_model, config.hub_revision))


def find_cached_weights(model: str, revision: str) -> str | None:
    """Return the path of the weights of `model` at `revision` in the hub's cache, or None if they are not there."""
    from huggingface_hub import try_to_load_from_cache  # deferred: models with random weights do not need it

    path = try_to_load_from_cache(model, _WEIGHTS_FILE, revision=revision)
    return path if isinstance(path, str) else None


def load_hub_weights(model: str, revision: str) -> StateDict:
    """Load the weights of `model` at `revision`. Once cached, they need no network."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return load_file(find_cached_weights(model, revision) or _download_weights(model, revision))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        # LocalEntryNotFoundError has one generic message for every failure of the metadata request.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        raise CheckpointError(
            f"cannot get {model} from the model hub: {format_exception_message(cause or error)}"
        ) from error


def clamp_hub_timeouts() -> None:
    """Lower the timeouts that the hub's client has read from the environment to `_MAX_TIMEOUT`, for this process.

    httpcore2 passes the connect timeout to epoll once it has tried every address of the host, and a larger one raises
    `OverflowError("timeout is too large")`. For a host with several addresses, only a slow connection gets that far.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT)


def _download_weights(model: str, revision: str) -> str:
    """Download the weights into the hub's cache and return their path. A failed transfer is retried with backoff."""
    from huggingface_hub import hf_hub_download

    clamp_hub_timeouts()
    logger, delays = logging.getLogger("huggingface_hub"), list(_RETRY_DELAYS)
    level = logger.level
    if level == logging.WARNING:  # its default, at which it logs two lines for each of its own retries
        logger.setLevel(logging.ERROR)
    try:
        while True:
            try:
                return hf_hub_download(model, _WEIGHTS_FILE, revision=revision)
            except Exception as error:
                if not delays or not _is_retryable(error):
                    raise
            time.sleep(delays.pop(0))
    finally:
        logger.setLevel(level)


def _is_retryable(error: Exception) -> bool:
    """Return whether `error`, from `hf_hub_download`, may be a transient failure of the transfer."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code >= 500  # the client itself retries 408 and 429
    if isinstance(error, LocalEntryNotFoundError):  # offline, or the client has already retried the metadata request
        return False
    is_filesystem_error = isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError)
    return not (is_filesystem_error or isinstance(error, ValueError))


def convert_hub_state(state: StateDict) -> StateDict:
    """Convert a SAM or SAM 2 state dict from the names of the transformers package to tallyrt's."""
    return join_point_embeddings({rename_parameter(name, _HUB_RENAMES): tensor for name, tensor in state.items()})
