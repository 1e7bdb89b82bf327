"""`compute_step`, and what it works with: pixels, views and the recorded examples."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from cifar_lab import Batch, Classifier, ImageDataModule, compose
from cifar_lab.config.settings import idle_settings
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run
from cifar_lab.runs.identity import Identity
from tests.helpers import (
    CONVNET,
    MLP,
    TINY,
    TRUST,
    in_process,
    interrupt,
    largest_gap,
    own,
    resume,
    train,
    weights_of,
)
from tests.training.stock import SHAPES, from_config, stock

PLAIN = {"crop_padding": 0, "flip": "none"}
TWINS = (*own("module", "Twins"), "data.views.second.cutout=8")
RECORD = "data.record_examples=true"


def first_batch(count=24, **settings):
    return ImageDataModule("shapes", **SHAPES, **settings).first_batch(count)


def test_pixels_are_the_stored_ones_and_normalize_leads_back():
    model, data = from_config(*MLP, "data.augment.crop_padding=0", "data.augment.flip=none")
    stored = torch.from_numpy(data.dataset.train.images[data.dataset.train.index.argsort()])
    for batch in (next(iter(data.train_dataloader())), next(iter(data.val_dataloader()))):
        expected = stored[batch.indices].permute(0, 3, 1, 2) / 255
        torch.testing.assert_close(batch.pixels, expected, atol=1e-6, rtol=0)
        assert 0 <= batch.pixels.min() <= batch.pixels.max() <= 1
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            back = model.normalize(expected.to(dtype))
            tolerance = 0.03 if dtype == torch.bfloat16 else 1e-5
            torch.testing.assert_close(back, batch.images.to(dtype), atol=tolerance, rtol=0)


def test_pixels_are_those_that_the_same_augmentation_gives_without_normalisation():
    augment = {"mixup": 1.0, "brightness": 0.4, "resolutions": [24]}
    unnormalised = first_batch(augment=augment, normalize=False).images
    torch.testing.assert_close(first_batch(augment=augment).pixels, unnormalised)


def test_a_module_normalises_as_its_trainers_data_and_a_teacher_as_it_was_trained():
    (model, data), (teacher, _) = from_config(*MLP), from_config(*MLP)
    other = ImageDataModule("shapes", **SHAPES, mean=[0.5] * 3, std=[0.25] * 3)
    model.teacher, black = teacher, torch.zeros(1, 3, 1, 1)
    stock().validate(model, other, verbose=False)
    assert model.normalize(black).flatten().tolist() == pytest.approx([-2] * 3)
    as_trained = -np.divide(data.normalization.mean, data.normalization.std)
    assert teacher.normalize(black).flatten().tolist() == pytest.approx(as_trained)
    model.normalize(black.requires_grad_()).sum().backward()  # after Lightning's inference mode
    assert black.grad.flatten().tolist() == pytest.approx([4] * 3)


def test_an_unknown_normalisation_is_not_guessed():
    images = torch.zeros(1, 3, 8, 8)
    with pytest.raises(CifarLabError, match="needs an ImageDataModule"):
        _ = Batch.of((images, torch.zeros(1).long())).pixels
    with pytest.raises(CifarLabError, match="does not know how"):
        Classifier(nn.Flatten()).normalize(images)


def test_a_view_has_the_same_images_and_its_own_draws_and_changes_no_other():
    strong = {"cutout": 8, "policy": "trivial", "contrast": 0.3, "flip": "alternating"}
    views = {"plain": PLAIN, "usual": {}, "a": strong, "b": strong, "small": {"resolutions": [16]}}
    batch = first_batch(views=views | {"mixed": {"mixup": 1.0}})
    assert torch.equal(batch.images, first_batch().images)
    assert torch.equal(batch.views["plain"], first_batch(augment=PLAIN).images)
    assert torch.equal(batch.views["b"], first_batch(views={"b": strong}).views["b"])
    for one, other in ((batch.images, batch.views["usual"]), (batch.views["a"], batch.views["b"])):
        assert (one != other).flatten(1).any(1).sum() >= 22
    assert batch.views["small"].shape == (24, 3, 16, 16)
    assert torch.equal(batch.view_targets["a"], batch.labels)
    assert batch.view_targets["mixed"].shape == (24, 10)


def test_views_are_part_of_the_identity_with_the_order_of_their_transforms():
    first, second = (own(f"data.views.v.transforms.{name}", "a.b") for name in "ab")
    variants = ([], ["data.views.v={}"], ["data.views.w={}"], first + second, second + first)
    assert len({Identity(compose(*words)).digest for words in variants}) == len(variants)
    with_view = compose(*first)
    assert compose(with_view, "data.views.v=null") == compose()
    assert compose(with_view, "data.views.v.transforms.a._target_=null") == compose(
        "data.views.v={}"
    )
    assert "data.views has no effect" in "".join(idle_settings(with_view))
    with pytest.raises(CifarLabError, match=r"data\.views\.v\.flip=up is not allowed"):
        compose("data.views.v.flip=up")


def test_passes_in_eval_mode_leave_batchnorm_alone_also_in_groups():
    class Idle(Classifier):
        def compute_step(self, batch):
            self.network.eval()
            self(batch.images)
            self.network.train()
            return super().compute_step(batch)

    for groups in ("null", "6"):
        config = compose(*TINY, *CONVNET, f"model.norm_batch={groups}", "trainer.winograd=false")
        states = []
        for kind in (Classifier, Idle):
            data = ImageDataModule.from_config(config)
            stock(max_steps=2, limit_val_batches=0).fit(
                model := kind.from_config(config, data), data
            )
            states.append(model.state_dict())
        assert largest_gap(*states) == 0


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """It is stopped after its last step, so that the test alone comes after the resume."""
    folder = tmp_path_factory.mktemp("twins") / "run"
    extras = ("evaluation.test_curve=true", "logger.curves=true", "average.decay=0.5")
    return resume(interrupt(folder, *MLP, *TWINS, *extras, steps="[10]"), TRUST)


def test_a_run_without_logits_shows_no_accuracy_even_if_its_network_has_a_head(twins):
    assert twins.status == "finished"
    assert {value for key, value in twins.summary.items() if "accuracy" in key} == {None}
    filled = twins.metrics.dropna(axis=1, how="all").columns[2:]
    assert set(filled) == {"lr", "train/loss", "train/epoch_loss", "val/brightness"}
    assert not {"predictions.npz", "best.ckpt"} & {path.name for path in twins.path.rglob("*")}
    log = (twins.path / "train.log").read_text()
    assert ("trains no classifier" in log, "%" in log) == (True, False)


def test_reports_and_commands_take_a_run_without_a_classifier(twins, tmp_path, capsys):
    folder = shutil.copytree(twins.path, tmp_path / "run")
    in_process("cifar_lab.report", folder, "--list")
    in_process("cifar_lab.report", folder, "--markdown", tmp_path / "table.md")
    assert "Left out 1 run of" in " ".join("".join(capsys.readouterr()).split())
    in_process("cifar_lab.report", folder, "--metric", "train/epoch_loss")
    in_process("cifar_lab.evaluate", folder, "--as", "own", "--scorer", "tests.ideas.spread")
    assert load_run(folder).evaluations["own"].results["spread"] > 0
    for command, *words in (
        ("evaluate",),
        ("evaluate", "--as", "plain"),
        ("evaluate", "--scorer", "pgd"),
        ("predict", tmp_path),
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit):
            in_process(f"cifar_lab.{command}", folder, *words)
        assert "trained no classifier" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.slow
def test_a_page_has_runs_with_and_without_a_classifier(twins, tmp_path):
    other = train(tmp_path / "other", *MLP)
    for paths in ([twins.path], [twins.path, other.path]):
        in_process("cifar_lab.report", *paths, "--html", tmp_path / "page.html")
        assert "No error analysis" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("named", [False, True])
def test_a_network_without_class_logits_is_forecast_trained_and_opened(tmp_path, named, capsys):
    recipe = (*TWINS, *own("model", "Encoder", named=named), "trainer.max_steps=2")
    train(tmp_path, *recipe, "dry_run=true")
    assert "Expected: about" in capsys.readouterr().out
    done = train(tmp_path, *recipe)
    model = done.load_model(trust_code=True)
    output = model(torch.zeros(2, 32, 32, 3, dtype=torch.uint8))
    assert (output["points"] if named else output).shape == (2, 7)
    assert not Classifier.load_from_checkpoint(tmp_path, trust_code=True).classifies


@pytest.mark.slow
def test_a_compiled_step_with_an_attack_and_a_view_learns_the_same(tmp_path):
    recipe = (*MLP, *own("module", "Consistent"), "data.views.second.cutout=8", "optimizer=sgd")
    recipe += ("optimizer.lr=0.01", "trainer.max_steps=3")
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    plain, compiled = (
        weights_of(train(tmp_path / flag, *recipe, f"trainer.compile={flag}").path)
        for flag in ("false", "true")
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert largest_gap(plain, compiled) < 1e-5


def test_other_outputs_are_never_scored_as_classes(tmp_path):
    late = (*own("module", "Slipping", slip="side_head", late=True), *own("model", "Encoder"))
    with pytest.raises(CifarLabError, match="forward must give a logit for each class"):
        train(tmp_path, *late)


@pytest.mark.parametrize("passes", [1, 3])
def test_the_recorded_examples_are_what_a_second_forward_pass_finds(tmp_path, passes):
    recipe = (*MLP, f"data.hard_examples.passes={passes}", "data.augment.flip=alternating")
    recipe += ("trainer.max_epochs=3", "trainer.max_steps=13", "data.subset=0.97")
    watch = own("trainer.callbacks.losses", "tests.data.watchers.Losses", file=tmp_path / "seen")
    watched = train(tmp_path / "watched", *recipe, *watch)
    done = train(tmp_path / "run", *recipe, RECORD)
    assert largest_gap(weights_of(done.path), weights_of(watched.path)) == 0
    expected = {}
    for step, line in enumerate((tmp_path / "seen").read_text().splitlines()):
        indices, losses, _ = json.loads(line)
        expected |= {(i, step // 5 + 1): loss for i, loss in zip(indices, losses, strict=True)}
    examples = done.examples
    assert len(examples) == done.summary["data"]["train_images"]
    assert examples["loss"].stack().dropna().to_dict() == pytest.approx(expected)
    assert examples["correct"].isna().equals(examples["loss"].isna())
    if passes == 1:
        by_epoch = done.metrics["train/epoch_accuracy"].dropna().tolist()
        assert examples["correct"].mean().tolist() == pytest.approx(by_epoch)
    with pytest.raises(CifarLabError, match=r"data\.record_examples=true"):
        _ = watched.examples


def test_a_stock_trainer_records_the_same_with_one_pass_a_step_and_a_longer_run_goes_on(tmp_path):
    short = train(tmp_path, *MLP, RECORD).examples
    (model, data), passes = from_config(*MLP, RECORD), []
    model.network.register_forward_hook(lambda network, *_: passes.append(network.training))
    stock(max_epochs=2).fit(model, data)
    assert (data.examples.equals(short), sum(passes)) == (True, 10)
    longer = resume(tmp_path, "trainer.max_epochs=3").examples
    assert longer[short.columns].equals(short)
    assert longer["loss"].count().tolist() == [120] * 3


def test_a_layer_named_normalize_is_not_hidden_by_the_method():
    model = Classifier(torch.nn.Flatten())
    model.normalize = torch.nn.Tanh()
    assert torch.equal(model.normalize(torch.ones(3)), torch.ones(3).tanh())
