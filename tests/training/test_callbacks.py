import re

import pytest
import torch
from lightning.pytorch import callbacks as stock

from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.model import load_model
from cifar_lab.training.callbacks.configured import build_callbacks
from tests.helpers import (
    CONVNET,
    MLP,
    ROOT,
    TRUST,
    checkpoint_of,
    interrupt,
    largest_gap,
    own,
    probe,
    resume,
    struck_like_calm,
    train,
    weights_of,
)


def lightning(name, **arguments):
    return probe(name, _target_=f"lightning.pytorch.callbacks.{name}", **arguments)


@pytest.mark.parametrize("monitor", ["val/loss", "train/loss"])
def test_early_stopping_ends_at_the_same_step_after_a_resume(tmp_path, monitor):
    stopper = lightning("EarlyStopping", monitor=monitor, patience=2, min_delta=9)
    recipe = (*MLP, "trainer.val_check_interval=2", *stopper)
    calm = struck_like_calm(tmp_path, *recipe, steps="[4,6]")
    assert (calm.status, calm.summary["steps"], calm.summary["test_images"]) == ("finished", 6, 31)


def test_a_model_checkpoint_leaves_the_runs_own_alone(tmp_path):
    saver = lightning("ModelCheckpoint", every_n_train_steps=3, save_last=True)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, *MLP, "trainer.log_every_n_steps=50", *saver, *probe("Fail", step=10))
    assert checkpoint_of(tmp_path)["global_step"] == 5
    assert load_model(tmp_path / "callbacks").steps == 9


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lightning("RichProgressBar"), "enable_progress_bar"),
        (lightning("EarlyStopping", monitor="nothing"), "val/loss"),
        (lightning("EarlyStopping"), "monitor"),
    ],
)
def test_unusable_callbacks_are_explained(tmp_path, callback, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path, *MLP, *callback)


@pytest.mark.parametrize("split", ["auto", "cpu-multiprocess"])
def test_the_learning_rate_monitor_logs_the_rate_that_each_step_used(tmp_path, split):
    devices = (f"trainer.strategy={split}", f"trainer.devices={1 + (split != 'auto')}")
    interrupt(tmp_path, *MLP, *devices, *lightning("LearningRateMonitor"))
    metrics = resume(tmp_path, TRUST).metrics
    assert metrics["lr"].nunique() == 10
    assert metrics["lr-Adam/biases"].tolist() == pytest.approx(metrics["lr"].tolist())


def test_a_model_checkpoint_saves_at_each_epochs_end_without_validation(tmp_path):
    train(tmp_path, *MLP, "data.val_size=0", *lightning("ModelCheckpoint", save_top_k=-1))
    saved = sorted((tmp_path / "callbacks" / "checkpoints").iterdir())
    assert [path.name for path in saved] == ["epoch=0-step=6.ckpt", "epoch=1-step=12.ckpt"]
    assert [load_model(path).steps for path in saved] == [6, 12]


@pytest.mark.parametrize(("late", "first"), [(False, 0), (True, 5)])
def test_an_added_group_follows_the_schedule_and_resumes(tmp_path, late, first):
    recipe = (*MLP, *own("trainer.callbacks.add", "AddGroup", late=late))
    recipe += (*lightning("LearningRateMonitor"),)
    metrics = struck_like_calm(tmp_path, *recipe).metrics[first:]
    assert metrics["lr-Adam/new"][1:].tolist() == pytest.approx((metrics["lr"][1:] / 3).tolist())


BACKBONE = lightning("BackboneFinetuning", unfreeze_backbone_at_epoch=1)


@pytest.mark.parametrize(
    "recipe",
    [
        (*MLP, *BACKBONE, *own("scheduler", "torch.optim.lr_scheduler.CosineAnnealingLR")),
        (*CONVNET, "optimizer=muon", *own("trainer.callbacks.thaw", "Thaw")),
    ],
)
def test_fine_tuning_thaws_at_its_epoch_and_resumes(tmp_path, recipe):
    done = struck_like_calm(tmp_path, *recipe, "trainer.max_epochs=3", steps="[3,7,12]")
    frozen = train(tmp_path / "frozen", *recipe, "trainer.max_epochs=1")
    untrained = train(tmp_path / "untrained", *recipe, "trainer.max_steps=1")
    key = next(key for key in weights_of(done.path) if ".blocks." in key)
    assert torch.equal(weights_of(frozen.path)[key], weights_of(untrained.path)[key])
    assert not torch.equal(weights_of(done.path)[key], weights_of(untrained.path)[key])


def test_ranks_exchange_the_gradients_of_what_is_thawed(tmp_path):
    recipe = (*MLP, *BACKBONE, "trainer.precision=64")
    alone = train(tmp_path / "alone", *recipe)
    ranks = train(tmp_path / "ranks", *recipe, "trainer.devices=2")
    assert largest_gap(weights_of(alone.path), weights_of(ranks.path)) < 1e-10


def test_another_callback_on_resume_is_said_and_logged(tmp_path):
    interrupt(tmp_path, *MLP)
    done = resume(tmp_path, *probe("Signal", _target_="tests.ideas.SetRate"))
    assert done.config["trainer"]["callbacks"] == {"Signal": {"_target_": "tests.ideas.SetRate"}}
    said = r"trainer.callbacks.Signal changes from .*probes.Signal.*steps.* to .*ideas.SetRate"
    assert re.search(said, (tmp_path / "train.log").read_text())


# Each of these is in a test of this file or of test_pruning.py, itself or through a subclass.
WORKING = {
    "BackboneFinetuning", "BaseFinetuning", "Callback", "Checkpoint", "DeviceStatsMonitor",
    "EarlyStopping", "LambdaCallback", "LearningRateMonitor", "ModelCheckpoint", "ModelPruning",
    "ModelSummary", "RichModelSummary", "ThroughputMonitor", "Timer",
}  # fmt: skip


@pytest.mark.parametrize("name", stock.__all__)
def test_every_stock_callback_works_or_is_refused_by_name(name):
    assert name in ("Callback", "Checkpoint") or f"`{name}`" in (ROOT / "docs/ideas.md").read_text()
    if name not in WORKING:
        with pytest.raises(CifarLabError, match=rf"{name} cannot be Lightning's \w+\. Use "):
            build_callbacks(
                with_setting(
                    Config(), "trainer.callbacks", {name: {"_target_": f"{stock.__name__}.{name}"}}
                ),
                10,
            )


@pytest.mark.filterwarnings("ignore:When using the `ThroughputMonitor`")
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_throughput_monitor_adds_columns_and_resumes(tmp_path, devices):
    size = "{_target_:operator.attrgetter,_args_:[count]}"
    monitor = lightning("ThroughputMonitor", batch_size_fn=size, window_size=2)
    interrupt(tmp_path, *MLP, *monitor, f"trainer.devices={devices}")
    metrics = resume(tmp_path, TRUST).metrics
    assert metrics["train/samples"][:3].tolist() == [n * 24 / devices for n in (1, 2, 3)]
    assert metrics["train/device/samples_per_sec"].iloc[-1] > 0


def test_the_other_stock_callbacks_of_the_manual_work(tmp_path, capsys):
    callbacks = (*lightning("DeviceStatsMonitor"), *lightning("ModelSummary"))
    callbacks += (*lightning("Timer", duration="'00:00:00:00'"), *lightning("LambdaCallback"))
    done = train(tmp_path, *MLP, *callbacks, *lightning("RichModelSummary"))
    assert "Trainable params" in capsys.readouterr().out
    assert (done.status, done.summary["stopped_early"]) == ("finished", True)
