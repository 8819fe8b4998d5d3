import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from tallyrt.errors import CheckpointError
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint
from tallyrt_training.checkpoints.resolve import open_checkpoint
from tallyrt_training.checkpoints.upstream import convert_upstream_state, import_upstream_checkpoint
from tallyrt_training.geco.config import PRESETS
from tests.support import seeded
from tests.support.paths import ROOT


def build_meta_state(reference, kind):
    return {
        name: torch.empty(shape, device="meta") for name, shape in seeded.read_upstream_shapes(reference, kind).items()
    }


@pytest.mark.parametrize("kind", ["few_shot", "zero_shot"])
def test_convert_upstream_state_maps_every_tensor(reference, kind):
    checkpoint = convert_upstream_state(build_meta_state(reference, kind), "GeCo.pth")
    assert (checkpoint.config.few_shot, checkpoint.config.zero_shot) == (kind == "few_shot", kind == "zero_shot")
    assert checkpoint._get_hub_prefixes() == ()


def test_convert_upstream_state_leaves_a_missing_refiner_to_the_hub(reference):
    state = {
        f"module.{name}": tensor
        for name, tensor in build_meta_state(reference, "few_shot").items()
        if not name.startswith(seeded.FROZEN_PREFIXES[1:])
    }
    assert convert_upstream_state(state, "GeCo.pth")._get_hub_prefixes() == ("refiner.",)


@pytest.mark.parametrize(
    ("name", "tensor", "expected_message"),
    [
        ("class_embed.0.bias", None, "missing"),
        ("backbone.backbone.blocks.9.attn.qkv.bias", None, "missing"),
        ("mask_decoder.iou_token.weight", None, "missing"),
        ("extra.weight", torch.zeros(1), "unexpected"),
        ("bbox_embed.layers.2.bias", torch.zeros(5), "wrong shape"),
    ],
)
def test_convert_upstream_state_rejects_mismatched_tensors(reference, name, tensor, expected_message):
    state = build_meta_state(reference, "few_shot") | {name: tensor}
    if tensor is None:
        del state[name]
    with pytest.raises(CheckpointError, match=expected_message):
        convert_upstream_state(state, "GeCo.pth")


def test_import_upstream_checkpoint_unpickles_no_code(tmp_path):
    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": CreatesDirectoryWhenUnpickled()}, tmp_path / "zipped.pth")
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(CreatesDirectoryWhenUnpickled(), protocol=2))
    for name in ("zipped.pth", "bare.pth"):
        with pytest.raises(CheckpointError, match="never unpickles code"):
            import_upstream_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_open_checkpoint_names_an_invalid_file(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    (tmp_path / "empty.pth").touch()
    (tmp_path / "truncated.safetensors").write_bytes(SHIPPED_PATHS["geco-tiny"].read_bytes()[:100_000])
    save_file({"x": torch.zeros(1)}, tmp_path / "foreign.safetensors")
    for path in [*tmp_path.iterdir(), tmp_path / "absent.pth"]:
        with pytest.raises(CheckpointError, match=path.name):
            open_checkpoint(str(path))


def test_checkpoint_round_trips_through_a_file(tmp_path):
    checkpoint = Checkpoint.create_untrained(PRESETS["geco-b"])
    checkpoint.save(tmp_path / "b.safetensors")
    loaded = Checkpoint.load(tmp_path / "b.safetensors")
    assert loaded.config == checkpoint.config
    torch.testing.assert_close(loaded.tensors, checkpoint.tensors, rtol=0, atol=0)


def test_checkpoint_load_rejects_a_newer_format(tmp_path):
    save_file({}, tmp_path / "new.safetensors", {"tallyrt": json.dumps({"format_version": 99})})
    with pytest.raises(CheckpointError, match="upgrade"):
        Checkpoint.load(tmp_path / "new.safetensors")


def test_checkpoint_load_reads_format_1(tmp_path):
    tensors = Checkpoint.load(SHIPPED_PATHS["geco-tiny"]).tensors
    metadata_path = ROOT / "tests" / "support" / "checkpoint_format_1.json"
    save_file(tensors, tmp_path / "old.safetensors", {"tallyrt": metadata_path.read_text()})
    old = Checkpoint.load(tmp_path / "old.safetensors")
    assert (old.config.name, old.config.settings.floor, old.tensors.keys()) == ("geco-tiny", 0.2, tensors.keys())


def test_shipped_geco_checkpoint_is_at_most_20_mb():
    assert SHIPPED_PATHS["geco-tiny"].stat().st_size <= 20e6
