"""The `tallyrt train` command."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from tallyrt.errors import Error
from tallyrt.utils.files import get_cache_directory

from .engine.recipe import FINE_TUNING_DEFAULTS, GauNetRecipe, GeCoRecipe

_GECO_PRESETS = ("geco-tiny", "geco-b", "geco-l", "geco-h")
_GAUNET_PRESETS = tuple(
    f"{prefix}-{network}" for prefix in ("gaunet", "plain") for network in ("resnet50", "mcnn", "csrnet", "sanet")
)
_RECIPE_TYPES = {"GeCo": GeCoRecipe, "GauNet": GauNetRecipe}


def register(subparsers: Any) -> None:
    """Add the `train` command to `subparsers`, with a flag for each recipe field."""
    parser = subparsers.add_parser("train", help="train a model on labeled images, or resume an interrupted run")
    parser.set_defaults(run=_run_train, extra="train")
    parser.add_argument("preset", metavar="PRESET", choices=_GECO_PRESETS + _GAUNET_PRESETS, help="%(choices)s")
    parser.add_argument(
        "--data", type=Path, required=True, metavar="PATH", help="a data set directory, a label file or data.yaml"
    )
    parser.add_argument("--classes", metavar="A,B", help="train on these classes only")
    parser.add_argument(
        "--init",
        nargs="?",
        const="",
        metavar="CHECKPOINT",
        help="fine-tune this checkpoint, or the shipped checkpoint of PRESET if no value is given",
    )
    parser.add_argument("--split", default="train", metavar="NAME", help="the split to train on (default: train)")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="output directory of the checkpoint and the resume state"
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=get_cache_directory() / "features",
        metavar="DIR",
        help="cache directory of GeCo's backbone features (default: %(default)s)",
    )
    for name, field_by_family in _collect_recipe_fields().items():
        help_text = "; ".join(_format_field_help(family, field) for family, field in field_by_family.items())
        value_type = type(next(iter(field_by_family.values())).default)
        parser.add_argument(_format_flag(name), type=value_type, metavar="N", help=help_text)


def _collect_recipe_fields() -> dict[str, dict[str, Field[Any]]]:
    """Return the fields of all recipes, by field name and then by model family."""
    recipe_fields: dict[str, dict[str, Field[Any]]] = {}
    for family, recipe_type in _RECIPE_TYPES.items():
        for field in fields(recipe_type):
            recipe_fields.setdefault(field.name, {})[family] = field
    return recipe_fields


def _format_field_help(family: str, field: Field[Any]) -> str:
    fine_tuning_default = FINE_TUNING_DEFAULTS[_RECIPE_TYPES[family]].get(field.name)
    suffix = "" if fine_tuning_default is None else f", or {fine_tuning_default} with --init"
    return f"{family}: {field.metadata['help']} (default: {field.default}{suffix})"


def _format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _run_train(options: Namespace) -> None:
    from tallyrt.datasets import merge_classes, read_dataset

    from .checkpoints.presets import PRESETS
    from .checkpoints.resolve import open_checkpoint
    from .engine import distributed
    from .gaunet.config import GauNetConfig
    from .tasks.gaunet.train import train_gaunet
    from .tasks.geco.train import train_geco

    family = "GeCo" if options.preset in _GECO_PRESETS else "GauNet"
    recipe_type, recipe_fields = _RECIPE_TYPES[family], _collect_recipe_fields()
    overrides = {name: value for name in recipe_fields if (value := getattr(options, name)) is not None}
    for name in overrides:
        if family not in recipe_fields[name]:
            raise Error(f"{_format_flag(name)} is not a setting of {options.preset}")
    initial_checkpoint = None if options.init is None else open_checkpoint(options.init or options.preset)
    config = initial_checkpoint.config if initial_checkpoint else PRESETS[options.preset]
    if config.name != options.preset:
        raise Error(f"--init {options.init} holds {config.name}, not {options.preset}")
    defaults = FINE_TUNING_DEFAULTS[recipe_type] if initial_checkpoint else {}
    recipe = recipe_type(**(defaults | overrides))
    samples = read_dataset(options.data, options.split, options.classes and options.classes.split(","))
    with distributed.init_distributed():
        if isinstance(config, GauNetConfig):
            checkpoint_path = train_gaunet(config, merge_classes(samples), options.out, recipe, initial_checkpoint)
        else:
            checkpoint_path = train_geco(config, samples, options.out, recipe, options.cache, initial_checkpoint)
        if distributed.get_rank() == 0:
            print(checkpoint_path)
