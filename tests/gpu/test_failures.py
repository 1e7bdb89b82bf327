"""A run that cannot learn in half precision fails, and names the likely cause."""

import pytest
from lightning.pytorch import Callback

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run
from tests.helpers import MLP, own, probe, train

SGD = (*MLP, "optimizer=sgd", "optimizer.lr=0.01", "trainer.emulate_precision=true")
FP16 = (*SGD, "trainer.precision=16-mixed", "trainer.limit_val_batches=0")


class Overflow(Callback):
    def __init__(self, first, last):
        self.steps = range(first - 1, last)

    def on_after_backward(self, trainer, module):
        if trainer.global_step in self.steps:
            next(module.parameters()).grad.fill_(float("nan"))


class Growth(Callback):
    """The weights grow by themselves, as under too high a rate."""

    def on_train_batch_end(self, trainer, module, *_):
        module.network.head.weight.data.mul_(1e6)


def planted(name, **arguments):
    return own("trainer.callbacks.planted", f"tests.gpu.test_failures.{name}", **arguments)


@pytest.mark.parametrize(
    ("last", "epochs", "message"),
    [(7, 2, "6 of 10 updates"), (999, 99, "40 updates in a row, up to step 41")],
)
def test_a_run_whose_updates_are_mostly_skipped_fails(tmp_path, last, epochs, message):
    with pytest.raises(CifarLabError, match=f"scaler skipped {message}.*trainer.precision=32"):
        train(
            tmp_path,
            *FP16,
            f"trainer.max_epochs={epochs}",
            *planted("Overflow", first=2, last=last),
        )
    assert load_run(tmp_path).status == "failed"


def test_half_of_the_updates_may_be_skipped(tmp_path):
    summary = train(tmp_path, *FP16, *planted("Overflow", first=1, last=5)).summary
    assert (summary["status"], summary["skipped_steps"]) == ("finished", 5)


@pytest.mark.parametrize(
    ("precision", "fault", "blames_the_rate"),
    [
        ("bf16", probe("Poison", step=3, what="gradient"), False),
        ("bf16", planted("Growth"), True),
        ("32", probe("Poison", step=3, what="gradient"), True),
    ],
)
def test_the_rate_is_blamed_only_without_a_better_suspect(
    tmp_path, precision, fault, blames_the_rate
):
    with pytest.raises(CifarLabError, match="stopped being finite") as failure:
        train(tmp_path, *SGD, f"trainer.precision={precision}", *fault)
    said = str(failure.value)
    assert ("optimizer.lr" in said, "bf16" in said) == (blames_the_rate, not blames_the_rate)
