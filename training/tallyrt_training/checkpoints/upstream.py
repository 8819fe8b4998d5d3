"""Import of GeCo.pth, the checkpoint of GeCo's authors."""

from __future__ import annotations

import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import torch

from tallyrt.errors import CheckpointError, format_exception_message
from tallyrt_training.geco.config import PRESETS, GeCoConfig

from .checkpoint import Checkpoint
from .hub import SAM_RENAMES, RenameRules, StateDict, join_point_embeddings, rename_parameter

_RENAMES: RenameRules = (
    (r"^module\.", ""),
    (r"^backbone\.(compress_vit_feat|embedding_encoder)\.", r"head.features.\1."),
    (r"^backbone\.backbone\.", "backbone."),
    (r"^exemplars$", "head.zero_shot.objectness"),
    (r"^shape_or_objectness\.2\.", "shape_or_objectness.1."),
    (r"^shape_or_objectness\.4\.", "shape_or_objectness.2."),
    (r"^shape_or_objectness\.", "head.exemplars.shape.layers."),
    (r"^adapt_features\.image_to_prototype_attn\.", "head.zero_shot.attention."),
    (r"^adapt_features\.upscale\.(\d)\.layer\.0\.", r"head.query_decoder.convs.\1."),
    (r"^adapt_features\.upscale_hq\.layer\.0\.", "head.query_decoder.convs.2."),
    (r"^adapt_features\.", "head.query_encoder."),
    (r"^class_embed\.0\.", "head.query_decoder.objectness_projection."),
    (r"^bbox_embed\.", "head.query_decoder.box_mlp."),
    (r"pe_layer\.positional_encoding_gaussian_matrix$", "positions.frequencies"),
    (r"^prompt_encoder\.", "head.query_encoder."),
    (r"^prompt_encoder_sam\.", "refiner."),
    (r"\.point_embeddings\.", ".point_embed."),
    *SAM_RENAMES,
)
# The second copy of SAM's prompt encoder, and its layers for mask prompts, which GeCo never uses.
_UNUSED_NAMES = re.compile(r"(module\.)?prompt_encoder_sam(_\.|\.mask_downscaling\.)")


def convert_upstream_state(state: StateDict, source: str, config: GeCoConfig = PRESETS["geco-h"]) -> Checkpoint:
    """Rename and validate the tensors of the authors' state dict. `source` names it in a `CheckpointError`.

    The config's `few_shot` and `zero_shot` are set by which prototype weights `state` holds.
    """
    tensors = {
        rename_parameter(name, _RENAMES): tensor for name, tensor in state.items() if not _UNUSED_NAMES.match(name)
    }
    few_shot = any(name.startswith("head.exemplars.") for name in tensors)
    zero_shot = any(name.startswith("head.zero_shot.") for name in tensors)
    if not (few_shot or zero_shot):
        raise CheckpointError(
            f"{source} is not a GeCo checkpoint: it has neither shape nor zero-shot prototype weights"
        )
    checkpoint = Checkpoint(replace(config, few_shot=few_shot, zero_shot=zero_shot), join_point_embeddings(tensors))
    checkpoint.validate_tensors(source)
    return checkpoint


def import_upstream_checkpoint(path: str | Path, config: GeCoConfig = PRESETS["geco-h"]) -> Checkpoint:
    """Load the authors' PyTorch file without running any code in it. Raises `CheckpointError` for other files."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds objects other than weights, and tallyrt never unpickles code") from error
    except Exception as error:  # a file of another format can make the unpickler raise almost any exception
        raise CheckpointError(
            f"cannot read {path} as a PyTorch checkpoint: {format_exception_message(error)}"
        ) from error
    state = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and torch.is_tensor(value) for name, value in state.items()
    ):
        raise CheckpointError(f'{path} is not a GeCo checkpoint: it holds no state dict under "model"')
    return convert_upstream_state(state, str(path), config)
