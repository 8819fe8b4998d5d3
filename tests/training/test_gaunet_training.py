from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.io import savemat

import tallyrt
from tallyrt.core.bundle import Bundle
from tallyrt.datasets import read_dataset
from tallyrt.errors import CheckpointError, Error, ImageError
from tallyrt.samples import render_crowd_scene
from tallyrt_export.export import export_bundle
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint
from tallyrt_training.engine.muon import orthogonalize_matrix
from tallyrt_training.engine.recipe import GauNetRecipe
from tallyrt_training.gaunet import GaussianConv2d
from tallyrt_training.gaunet.config import PRESETS
from tallyrt_training.tasks.gaunet.calibration import predict_density
from tallyrt_training.tasks.gaunet.train import GauNetTrainer, split_held_out, train_gaunet
from tests.support.build_engines import build_all_engines

NETWORKS = ("mcnn", "csrnet", "sanet", "resnet50")
SHORT_RECIPE = GauNetRecipe(steps=8, samples_per_step=1, crop=64, held_out_share=0.34)


@pytest.fixture
def crowd_dataset(tmp_path):
    """Three images in UCF-QNRF's layout, with random points."""
    image_directory = tmp_path / "data" / "Train"
    image_directory.mkdir(parents=True)
    for count in (5, 10, 20):
        Image.fromarray(render_crowd_scene((120, 90), count)).save(image_directory / f"{count}.png")
        savemat(
            image_directory / f"{count}_ann.mat", {"annPoints": np.random.default_rng(count).uniform(0, 90, (count, 2))}
        )
    return image_directory.parent


@pytest.mark.parametrize(
    "network", ["mcnn", "resnet50", *(pytest.param(name, marks=pytest.mark.slow) for name in ("csrnet", "sanet"))]
)
def test_gaunet_network_learns_real_crowds_and_exports(network, shanghaitech, tmp_path, request, monkeypatch):
    config, samples = PRESETS[f"gaunet-{network}"], read_dataset(shanghaitech, "train")[:4]
    trainer = GauNetTrainer(config, samples, GauNetRecipe(steps=10, samples_per_step=2, crop=64), tmp_path)
    batch = trainer.crop_sampler.sample_batch(2, np.random.default_rng(1))
    trainer.crop_sampler.sample_batch = lambda *_: batch  # so few steps over changing crops would show mostly noise
    trainer.initialize_weights()
    trainer.initialize_weights = lambda: None
    initial_loss = next(trainer.compute_losses(None)).item()
    trainer.run()
    assert next(trainer.compute_losses(None)).item() < 0.9 * initial_loss

    if network == "resnet50":  # it has a fully trained checkpoint, and the engine tests build its engines
        checkpoint = Checkpoint.load(SHIPPED_PATHS[config.name])
        bundle = Bundle.open(request.getfixturevalue("crowd_bundle"))
    else:
        monkeypatch.setattr("tallyrt.verification.gaunet.SAMPLES", {"a small crowd": ((192, 160), 40)})
        monkeypatch.setattr("tallyrt_export.graph.gaussian_lowering._TIMED_ELEMENT_COUNT", 30_000)
        checkpoint = Checkpoint(config, trainer.model.state_dict())
        bundle = export_bundle(checkpoint, tmp_path / "bundle")
        assert len(build_all_engines(bundle, tmp_path / "engines", ["density"])) == 2
    pixels = samples[0].read_pixels()[-220:, 100:350]
    expected = predict_density(checkpoint.build_model(), pixels).sum()
    assert expected > 10
    tolerances = {"fp32": 0.001, "bf16": 0.01, "int8": 0.015}
    for backend, precision in (("openvino", "fp32"), ("onnxruntime", "fp32"), ("auto", "auto")):
        counter = tallyrt.load(bundle.path, backend, precision=precision)
        assert counter.count(pixels).count == pytest.approx(expected, rel=tolerances[counter.precision])


@pytest.mark.parametrize("network", NETWORKS)
def test_plain_preset_differs_only_in_its_convolutions(network):
    with torch.device("meta"):
        gaussian, plain = (
            Checkpoint(PRESETS[f"{prefix}-{network}"], {}).build_empty_model() for prefix in ("gaunet", "plain")
        )
    pairs = list(zip(gaussian.modules(), plain.modules(), strict=True))
    swapped = [
        (gaussian_layer, plain_layer)
        for gaussian_layer, plain_layer in pairs
        if type(gaussian_layer) is not type(plain_layer)
    ]
    assert len(swapped) == {"mcnn": 15, "csrnet": 27, "sanet": 19, "resnet50": 13}[network]
    for gaussian_layer, plain_layer in swapped:
        assert (type(gaussian_layer), type(plain_layer)) == (GaussianConv2d, torch.nn.Conv2d)
        for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"):
            assert getattr(gaussian_layer, name) == getattr(plain_layer, name)


def test_train_gaunet_resumes_an_interrupted_run_exactly(crowd_dataset, tmp_path, monkeypatch):
    config, run_step = PRESETS["gaunet-mcnn"], GauNetTrainer._run_step
    monkeypatch.setattr("tallyrt_training.engine.trainer._MAX_SAVE_INTERVAL", 3)
    samples = read_dataset(crowd_dataset, "train")
    uninterrupted = Checkpoint.load(train_gaunet(config, samples, tmp_path / "uninterrupted", SHORT_RECIPE))
    assert uninterrupted.notes["held_out_images"] == ["10.png"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GauNetTrainer, "_run_step", lambda self: 1 / 0 if self.step == 5 else run_step(self))
        train_gaunet(config, samples, tmp_path / "interrupted", SHORT_RECIPE)
    torch.testing.assert_close(
        Checkpoint.load(train_gaunet(config, samples, tmp_path / "interrupted", SHORT_RECIPE)).tensors,
        uninterrupted.tensors,
    )
    with pytest.raises(CheckpointError, match="another preset, data set or seed"):
        train_gaunet(config, samples, tmp_path / "uninterrupted", replace(SHORT_RECIPE, annotation_noise=16))


@pytest.fixture
def train_briefly(crowd_dataset, tmp_path):
    """Trains plain-mcnn for two steps into `tmp_path / "run"`, with the given recipe fields."""
    samples, recipe = read_dataset(crowd_dataset, "train"), replace(SHORT_RECIPE, steps=2, held_out_share=0)
    return lambda **fields: train_gaunet(PRESETS["plain-mcnn"], samples, tmp_path / "run", replace(recipe, **fields))


def test_train_gaunet_rejects_other_settings_and_never_replaces_its_checkpoint(train_briefly):
    checkpoint_path = train_briefly()
    resume_path, inode = checkpoint_path.with_name("resume.pt"), checkpoint_path.stat().st_ino
    with pytest.raises(CheckpointError, match=r"other settings \(--steps 2, not 3; --learning-rate 0.001, not 1e-05"):
        train_briefly(steps=3, learning_rate=1e-5)
    assert train_briefly() == checkpoint_path

    state = torch.load(resume_path, weights_only=True)
    torch.save({key: value for key, value in state.items() if key not in ("recipe", "loss")}, resume_path)
    with pytest.raises(CheckpointError, match="other settings"):  # the checkpoint has the recipe too
        train_briefly(learning_rate=1e-5)
    with pytest.raises(CheckpointError, match="never replaces a checkpoint"):
        train_briefly(steps=3)
    resume_path.unlink()
    with pytest.raises(CheckpointError, match=r"no resume\.pt"):
        train_briefly(seed=5)
    assert checkpoint_path.stat().st_ino == inode


def test_train_gaunet_resumes_a_state_without_a_recipe(train_briefly, tmp_path, monkeypatch):
    monkeypatch.setattr("tallyrt_training.engine.trainer._MAX_SAVE_INTERVAL", 1)
    run_step, resume_path, steps = GauNetTrainer._run_step, tmp_path / "run/resume.pt", []

    def fail_second_call(trainer):
        steps.append(trainer.step)
        return 1 / 0 if len(steps) == 2 else run_step(trainer)

    monkeypatch.setattr(GauNetTrainer, "_run_step", fail_second_call)
    with pytest.raises(ZeroDivisionError):
        train_briefly()
    state = torch.load(resume_path, weights_only=True)
    torch.save({key: value for key, value in state.items() if key not in ("recipe", "loss")}, resume_path)
    plot_path = resume_path.with_name("loss.png")
    plot_path.write_text("mine")
    with pytest.raises(Error, match="not a plot that tallyrt wrote"):
        train_briefly()
    Figure((1, 1)).savefig(plot_path)
    assert train_briefly().is_file() and steps == [0, 1, 1]


@pytest.mark.parametrize("name", ["log.jsonl", "loss.png", "resume.pt", "plain-mcnn.safetensors"])
def test_train_gaunet_does_not_replace_a_user_file(train_briefly, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(CheckpointError, match=name):
        train_briefly()
    assert {path.name: path.read_text() for path in (tmp_path / "run").iterdir()} == {name: "mine"}


def test_cli_trains_exports_and_evaluates_a_plain_preset(crowd_dataset, cli):
    assert (
        cli("train", "plain-mcnn", "--data", crowd_dataset, "--out", "run", "--steps", 2, "--crop", 64).returncode == 0
    )
    assert "matches PyTorch" in cli("export", "run/plain-mcnn.safetensors", "--out", "bundle").stdout
    assert "(3 images)" in cli("eval", "--model", "bundle", "--data", crowd_dataset, "--split", "train").stdout


def test_train_gaunet_reports_a_corrupt_image_before_training(crowd_dataset, tmp_path):
    (crowd_dataset / "Train" / "10.png").write_text("not an image")
    with pytest.raises(ImageError, match=r"10\.png"):
        train_gaunet(PRESETS["plain-mcnn"], read_dataset(crowd_dataset, "train"), tmp_path / "run", SHORT_RECIPE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalize_matrix_moves_singular_values_toward_one(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = (left.T @ orthogonalize_matrix(left * torch.logspace(0, -1.5, 8) @ right) @ right.T).diagonal()
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


def test_shipped_gaunet_is_at_most_30_mb_and_uses_the_default_recipe(shanghaitech):
    notes, recipe = Checkpoint.load(SHIPPED_PATHS["gaunet-resnet50"]).notes, GauNetRecipe()
    assert SHIPPED_PATHS["gaunet-resnet50"].stat().st_size <= 30e6 and GauNetRecipe(**notes["recipe"]) == recipe
    _, held_out = split_held_out(read_dataset(shanghaitech, "train"), recipe.held_out_share)
    assert notes["held_out_images"] == [sample.path.name for sample in held_out]
