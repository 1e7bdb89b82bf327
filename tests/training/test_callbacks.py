import pytest

from benchmarks.soak import differences
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.runs.model import load_model
from tests.helpers import MLP, checkpoint_of, probe, resume, train


def lightning(name, **arguments):
    return probe(name, _target_=f"lightning.pytorch.callbacks.{name}", **arguments)


@pytest.mark.parametrize("monitor", ["val/loss", "train/loss"])
def test_early_stopping_ends_at_the_same_step_after_a_resume(tmp_path, monitor):
    stopper = lightning("EarlyStopping", monitor=monitor, patience=2, min_delta=9)
    recipe = (*MLP, "trainer.val_check_interval=2", *stopper)
    calm = train(tmp_path / "calm", *recipe)
    assert (calm.status, calm.summary["steps"], calm.summary["test_images"]) == ("finished", 6, 31)
    with pytest.raises(Interrupted):
        train(tmp_path / "struck", *recipe, *probe("Signal", steps="[4,6]"))
    with pytest.raises(Interrupted):
        resume(tmp_path / "struck", "trust_code=true")
    assert differences(resume(tmp_path / "struck", "trust_code=true").path, calm.path) == []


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
        (lightning("StochasticWeightAveraging", swa_lrs=0.1), r"Use average\.decay"),
    ],
)
def test_unusable_callbacks_are_explained(tmp_path, callback, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path, *MLP, *callback)
