"""Fine-tuning from a checkpoint, on a user's labels, and with several workers."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tallyrt.core.boxes import get_box_centers
from tallyrt.datasets import LabeledImage, read_dataset
from tallyrt.errors import CheckpointError
from tallyrt.samples import COINS, render_crowd_scene
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint
from tallyrt_training.checkpoints.presets import PRESETS as ALL_PRESETS
from tallyrt_training.engine.recipe import GauNetRecipe, GeCoRecipe
from tallyrt_training.geco.config import PRESETS
from tallyrt_training.geco.model import GeCo
from tallyrt_training.tasks.gaunet.train import GauNetTrainer
from tallyrt_training.tasks.geco import feature_cache
from tallyrt_training.tasks.geco.episodes import EpisodeSampler
from tallyrt_training.tasks.geco.train import train_geco
from tests.support import seeded

SHORT_RECIPE = GeCoRecipe(
    views_per_image=1, pretraining_steps=0, detection_steps=2, samples_per_step=1, held_out_share=0
)


def write_point_dataset(directory, pixels, points):
    Image.fromarray(pixels).save(directory / "a.png")
    (directory / "points.csv").write_text("image,x,y\n" + "".join(f"a.png,{x},{y}\n" for x, y in points))
    return directory / "points.csv"


def test_train_command_fine_tunes_geco_on_point_labels(cli, counter, coins, tmp_path):
    detected_boxes = counter.count(coins, COINS.exemplars).xyxy  # model-labeled
    labels_path = write_point_dataset(tmp_path, coins.pixels, get_box_centers(detected_boxes))
    options = ["--least-views", 2, "--detection-steps", 3, "--cache", "cache"]
    process = cli("train", "geco-tiny", "--init", "--data", labels_path, "--out", "run", *options)
    assert process.returncode == 0, process.stderr
    tuned, shipped = (
        Checkpoint.load(path).tensors for path in (tmp_path / process.stdout.strip(), SHIPPED_PATHS["geco-tiny"])
    )
    assert 0 < max(float((tuned[name] - tensor).abs().max()) for name, tensor in shipped.items()) < 0.01
    assert Image.open(tmp_path / "run" / "loss.png").size == (700, 400)
    for view in (feature_cache.View(path, "plain", None).load("cpu") for path in (tmp_path / "cache").iterdir()):
        assert len(view["points"]) == 0 or 12 < (view["boxes"][:, 2:] - view["boxes"][:, :2]).median() < 60


def test_train_command_rejects_a_checkpoint_of_another_preset(cli, tmp_path):
    process = cli("train", "geco-b", "--init", "geco-tiny", "--data", tmp_path, "--out", "run")
    assert "geco-tiny holds geco-tiny, not geco-b" in process.stderr


def test_episodes_use_labeled_boxes_and_no_class_of_the_same_image_as_a_negative(tmp_path):
    boxes, checkpoint = np.array(COINS.exemplars, float), Checkpoint.load(SHIPPED_PATHS["geco-tiny"])
    samples = [
        LabeledImage(COINS.path, get_box_centers(class_boxes), class_boxes, name, boxes=class_boxes)
        for name, class_boxes in (("a", boxes[:1]), ("b", boxes[1:]))
    ]
    Image.new("RGB", (100, 100), "teal").save(tmp_path / "empty.png")
    samples.append(LabeledImage(tmp_path / "empty.png", np.empty((0, 2)), boxes=np.empty((0, 4))))
    views = feature_cache.plan_views(samples, checkpoint, SHORT_RECIPE, tmp_path)[:3]
    feature_cache.populate_cache(views, checkpoint.build_model(), torch.device("cpu"))
    first_view = views[0].load("cpu")
    torch.testing.assert_close(first_view["boxes"], first_view["exemplars"], atol=0.6, rtol=0)
    sampler, rng = EpisodeSampler(checkpoint.config, views, torch.device("cpu")), np.random.default_rng(0)
    episodes = [sampler.sample_episode(rng) for _ in range(150)]
    assert {len(episode.view["points"]) for episode in episodes if episode.is_negative} == {0}


def test_train_geco_preserves_a_custom_backbone_and_its_prompt_types(dataset, tmp_path):
    config = replace(PRESETS["geco-b"], vit=seeded.SMALL_VIT, decoder_widths=(16, 16, 16), zero_shot=False)
    initial, samples = Checkpoint(config, GeCo(config).state_dict()), read_dataset(dataset, "train")[:1]
    initial_tensors = {name: tensor.clone() for name, tensor in initial.tensors.items()}
    tuned = Checkpoint.load(train_geco(config, samples, tmp_path / "run", SHORT_RECIPE, tmp_path / "cache", initial))
    changed_components = {
        name.split(".")[0] for name, tensor in initial_tensors.items() if not torch.equal(tensor, tuned.tensors[name])
    }
    assert changed_components == {"head"} and not tuned.config.zero_shot
    with pytest.raises(CheckpointError, match="another preset, data set or seed"):
        train_geco(config, samples, tmp_path / "run", SHORT_RECIPE, tmp_path / "cache", tuned)


def test_distributed_training_matches_one_worker_with_both_batches(tmp_path, monkeypatch):
    labels_path = write_point_dataset(
        tmp_path, render_crowd_scene((120, 90), 9), np.random.default_rng(0).uniform(0, 90, (9, 2))
    )
    config, recipe = ALL_PRESETS["plain-mcnn"], GauNetRecipe(steps=3, samples_per_step=1, crop=64, learning_rate=3e-4)
    initial = Checkpoint.create_untrained(config)
    initial.save(tmp_path / "init.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    command = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "-m", "tallyrt", "train", "plain-mcnn", "--init=init.safetensors"]
    command += [f"--data={labels_path}", "--out=two", "--steps=3", "--samples-per-step=1", "--crop=64"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["two/plain-mcnn.safetensors"], process.stderr

    class TwoBatchTrainer(GauNetTrainer):
        def compute_losses(self, _):
            for rank in (0, 1):
                yield next(super().compute_losses(np.random.default_rng([self.seed, self.step, rank]))) / 2

    single_trainer = TwoBatchTrainer(config, read_dataset(labels_path, "train"), recipe, tmp_path / "one", initial)
    single_trainer.run()
    distributed_tensors = Checkpoint.load(tmp_path / "two" / "plain-mcnn.safetensors").tensors
    torch.testing.assert_close(distributed_tensors, single_trainer.ema_model.module.state_dict(), atol=1e-4, rtol=0)
    losses = [json.loads((tmp_path / name / "log.jsonl").read_text())["loss"] for name in ("one", "two")]
    assert losses[1] == pytest.approx(2 * losses[0], rel=1e-3)
