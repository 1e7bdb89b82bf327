import shutil

import pytest
import torch
from PIL import Image

from cifar_lab.config.loading.compose import ConfigLoader, Destination, compose
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError
from cifar_lab.training.run import run
from tests.helpers import (
    CONVNET,
    MLP,
    TINY,
    checkpoint_of,
    largest_gap,
    probe,
    train,
    weights_of,
)
from tests.probes import watched

EMULATE = "trainer.emulate_precision=true"
CLIPPED = (*MLP, "optimizer=sgd", "optimizer.lr=0.02", "trainer.gradient_clip_val=1", EMULATE)
OWN_MODEL = ("model=layer10_cnn", "model._target_=tests.probes.Small")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *CONVNET, "logger.curves=true")


def test_the_run_directory(finished):
    summary = finished.summary
    expected = {"format_version": 3, "status": "finished", "steps": 10, "planned_steps": 10}
    expected |= {"strategy": "single", "devices": 1, "precision": "32-true", "test_images": 31}
    assert summary | expected == summary
    assert summary["test_accuracy_tta"] is None
    assert 0 < summary["train_seconds"] < summary["total_seconds"]
    assert summary["images_per_second"] == pytest.approx(240 / summary["train_seconds"])
    assert summary["peak_memory_bytes"] > summary["activation_bytes"] > 1e6
    assert "synthetic" in summary["data"]["description"]
    assert finished.metrics["step"].tolist() == list(range(1, 11))
    assert finished.metrics["epoch"].tolist() == [1] * 5 + [2] * 5
    assert "Test accuracy" in (finished.path / "train.log").read_text()
    assert Image.open(finished.path / "curves.png").width > 600


def test_best_follows_validation_and_last_is_newest(finished):
    validated = finished.metrics.set_index("step")["val/accuracy"].dropna()
    assert list(validated.index) == [5, 10]
    assert checkpoint_of(finished.path, "best")["global_step"] == validated.idxmax()
    assert checkpoint_of(finished.path)["global_step"] == 10


def test_the_score_is_correct_over_total_with_the_final_weights(finished):
    model = finished.load_model()
    test = load_dataset(model.config.data).test
    logits, labels = model(torch.from_numpy(test.images)), torch.from_numpy(test.labels)
    assert finished.summary["test_accuracy"] == (logits.argmax(1) == labels).sum().item() / 31
    torch.testing.assert_close(torch.from_numpy(finished.predictions.logits), logits)


def test_one_seed_gives_identical_weights_and_another_gives_others(finished, tmp_path):
    torch.manual_seed(99)
    saved = ConfigLoader(config_path=finished.path).compose([]).config
    again, other = run(saved, tmp_path / "again"), train(tmp_path / "other", *CONVNET, "seed=1")
    assert largest_gap(weights_of(finished.path), weights_of(again.path)) == 0
    assert largest_gap(weights_of(finished.path), weights_of(other.path)) > 0.01


def test_the_optimizer_meets_torchs_schedule_under_any_limits(tmp_path):
    limits = ("trainer.limit_train_batches=3", "trainer.max_epochs=9", "trainer.max_steps=7")
    splits = ("trainer.accumulate_grad_batches=2", "trainer.val_check_interval=2")
    done = train(tmp_path / "run", *MLP, *limits, *splits, *probe("Watch", folder=tmp_path))
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    scheduler, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, 7), []
    for _ in range(7):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    seen = watched(tmp_path)
    assert [line["lr"] for line in seen[1::2]] == pytest.approx(expected)
    assert done.metrics["lr"].tolist() == pytest.approx(expected)
    assert done.metrics.dropna(subset="val/accuracy")["step"].tolist() == [2, 4, 6, 7]
    assert all(line["training"] for line in seen)


def test_a_test_curve_selects_nothing(tmp_path):
    done = train(tmp_path, *MLP, "data.val_size=0", "evaluation.test_curve=true")
    assert done.metrics["test_curve/loss"].iloc[-1] == pytest.approx(done.summary["test_loss"])
    assert done.metrics["val/accuracy"].isna().all()
    assert not (tmp_path / "checkpoints" / "best.ckpt").exists()


@pytest.fixture(scope="module")
def fp32_losses(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fp32"), *CLIPPED).metrics["train/loss"]


@pytest.mark.parametrize("precision", ["bf16", "bf16-true", "16-mixed", "64"])
def test_other_precisions_follow_fp32(tmp_path, fp32_losses, precision):
    other = train(tmp_path, *CLIPPED, f"trainer.precision={precision}")
    assert 0 < (other.metrics["train/loss"] - fp32_losses).abs().max() < 0.05
    assert other.summary["precision"].startswith(precision)


def test_a_skipped_fp16_update_is_counted_and_harmless(tmp_path):
    overflow = probe("Poison", step=1, what="gradient")
    recipe = (*MLP, "optimizer=sgd", "optimizer.lr=0.01", "trainer.precision=16-mixed", EMULATE)
    done = train(tmp_path, *recipe, *overflow)
    assert (done.summary["skipped_steps"], done.summary["steps"]) == (1, 10)
    assert checkpoint_of(tmp_path)["MixedPrecision"]["scale"] == 2**15


def test_memory_settings_shrink_the_activations(finished, tmp_path):
    def held(*overrides):
        shutil.rmtree(tmp_path)
        done = train(tmp_path, *CONVNET, "trainer.max_steps=1", *overrides)
        return done.summary["activation_bytes"] / finished.summary["activation_bytes"]

    assert held("trainer.accumulate_grad_batches=4") == pytest.approx(1 / 4, rel=0.01)
    assert 0.1 < held("model.gradient_checkpointing=true") < 0.4


def test_a_dry_run_prints_the_plan_alone(tmp_path, capsys):
    assert train(tmp_path / "run", "dry_run=true", "trainer.accumulate_grad_batches=2") is None
    printed = capsys.readouterr().out
    for words in ("synthetic", "1,276,682", "24 = 1 device x 2 micro-batches x 12", "10.2 MB"):
        assert words in printed
    assert not list(tmp_path.iterdir())


def test_runs_started_in_one_second_get_their_own_directories(tmp_path):
    config = compose(*TINY, *MLP, "trainer.max_steps=1")
    paths = [run(config, Destination(tmp_path / "now", from_clock=True)).path for _ in range(2)]
    assert [path.name for path in paths] == ["now", "now-2"]


@pytest.mark.slow
def test_compiling_keeps_the_keys_and_the_result(tmp_path):
    recipe = (*OWN_MODEL, "optimizer=sgd", "optimizer.lr=0.01", "trainer.max_steps=3")
    recipe += ("trainer.limit_val_batches=0", "trainer.limit_test_batches=0")
    plain = train(tmp_path / "plain", *recipe)
    compiled = train(tmp_path / "compiled", *recipe, "trainer.compile=true")
    assert largest_gap(weights_of(plain.path), weights_of(compiled.path)) < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=wrn model.dept=16", "Did you mean model.depth"),
        ("model=wrn model.depth=17", "such as 16 or 22"),
        ("model=wrn model.width=0", "width must be 1 or more"),
        ("model=wrn model.width=two", "model.width=two"),
        ("model.dropout=1.5", "dropout must be"),
        ("model._target_=no.such.Net", "Cannot import"),
        ("model._target_=cifar_lab.models.plain.nn.Identity", "not one of cifar_lab's"),
        ("data.augment.resolutions=[24,32]", "Remove 24"),
        ("init_from=nowhere", "Cannot read nowhere"),
        ("trainer.callbacks.x._target_=os.getcwd", "subclass of Lightning's Callback"),
        (f"{' '.join(OWN_MODEL)} model.gradient_checkpointing=true", "found no blocks"),
    ],
)
def test_mistakes_leave_no_directory(tmp_path, overrides, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path / "run", *overrides.split())
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_says_what_helps(tmp_path):
    with pytest.raises(CifarLabError, match=r"Out of memory.*accumulate_grad_batches"):
        train(tmp_path, *OWN_MODEL, "model.greedy=true")


def test_learning_on_the_real_data(tmp_path, real_data):
    limits = ("trainer.max_steps=50", "trainer.limit_test_batches=4", "data.val_size=0")
    data = (f"data.root={real_data}", "data.download.enabled=false", "data.batch_size=64")
    summary = run(compose(*data, *limits, "logger.curves=false"), tmp_path).summary
    assert summary["data"]["description"] == "CIFAR-10"
    assert summary["test_accuracy"] > 0.3


@pytest.mark.parametrize(
    ("settings", "is_told"),
    [
        ("data.batch_size=100", True),
        ("data.batch_size=100 trainer.max_epochs=100", False),
        ("", False),
    ],
)
def test_a_run_with_a_handful_of_steps_on_few_images_is_told_so(
    tmp_path, capsys, settings, is_told
):
    train(tmp_path, *MLP, *settings.split(), "dry_run=true")
    assert ("the run has only 2 steps" in (said := capsys.readouterr().out)) == is_told
    assert ("few images" in said) == is_told
