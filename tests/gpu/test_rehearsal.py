"""Every experiment, made small, trained with the settings that it would get on a GPU.

The CPU stands in for the card, with real values. `make gpu-check` runs the same on a real one.
"""

import functools
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

from cifar_lab.config.hardware.accelerators import CUDA
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import compose
from cifar_lab.training.run import run
from tests.conftest import ACCELERATOR
from tests.helpers import ROOT

CARDS = {"A100": (8, 0), "T4": (7, 5)}
EXPERIMENTS = sorted(file.stem for file in (ROOT / "conf" / "experiment").glob("*.yaml"))
QUICK = ("sprint90", "vit")  # `make test` has time for these
STEPS = 14
# One batch, over and over, so that even so few steps have something to learn.
SMALL = (
    "data=shapes", "data.train_size=64", "data.val_size=0", "data.test_size=10",
    "data.batch_size=16", "trainer.overfit_batches=1", f"trainer.max_steps={STEPS}",
    f"trainer.max_epochs={STEPS}", "trainer.log_every_n_steps=1", "logger.curves=false",
    "trainer.winograd=false", "trainer.emulate_precision=true",
)  # fmt: skip
NARROW = {
    "speednet": ("model.widths=[16,16,16]",),
    "wrn": ("model.depth=10", "model.width=1"),
    "wrn_preact": ("model.depth=10", "model.width=1"),
    "resnet56": ("model.depth=14",),
    "vit": ("model.width=32", "model.depth=2"),
    "timm": ("model.pretrained=false", "model.architecture=test_resnet"),
}


def made_small(experiment):
    config = compose(f"+experiment={experiment}")
    overrides = [f"+experiment={experiment}", *SMALL, *NARROW.get(config.model.name, ())]
    if config.data.hard_examples.passes > 1:  # they need batches to choose from
        overrides += ["trainer.overfit_batches=0", "data.train_size=32"]
    if config.model.name == "speednet":
        # One resolution is one compilation. The rates suit a head that is divided by its width.
        overrides += ["data.augment.resolutions=[24]", "optimizer.biases.lr=1"]
        return [*overrides, "optimizer.matrices.lr=10"]
    overrides += [f"data.image_size={32 if config.model.name == 'timm' else 8}"]
    overrides += [
        "data.augment.crop_padding=1",
        *["data.augment.cutout=2"] * bool(config.data.augment.cutout),
    ]
    if config.optimizer.name == "sgd":  # its rate is for batches of hundreds
        overrides += ["optimizer.lr=0.02", "optimizer.scale_lr=false"]
    return overrides


def hardware_on(card, experiment):
    answers = {"count": 1, "problem": None, "compiling_problem": None, "device_name": card}
    with (
        patch.multiple(CUDA, **{k: lambda *_, v=v: v for k, v in answers.items()}),
        patch("torch.cuda.get_device_capability", return_value=CARDS[card]),
        patch("torch.backends.mps.is_available", return_value=False),
    ):
        return resolve_hardware(compose(f"+experiment={experiment}").trainer)


@pytest.fixture(scope="module", autouse=True)
def tensor_cores():
    """Convolutions take and give 16 bits and add in 32, as a GPU's do.

    torch's own for 16 bits take minutes on most CPUs.
    """

    def widened(kernel, keys, *arguments):
        half = {a.dtype for a in arguments if torch.is_tensor(a) and a.itemsize == 2}
        wide = (a.float() if half and torch.is_tensor(a) else a for a in arguments)
        return tree_map_only(
            torch.Tensor, lambda t: t.to(*half or [t.dtype]), kernel.call_boxed(keys, *wide)
        )

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("convolution", "convolution_backward"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(widened, kernel), "CPU", with_keyset=True)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(experiment, accelerator, precision, compiles):
        hardware = {"accelerator": accelerator, "precision": precision, "compile": compiles}
        settings = (f"trainer.{key}={value}" for key, value in hardware.items())
        return run(compose(*made_small(experiment), *settings), tmp_path_factory.mktemp("run"))

    return train


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(ACCELERATOR, marks=pytest.mark.gpu, id="real")]
)
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "experiment",
    [pytest.param(e, marks=[pytest.mark.slow] * (e not in QUICK)) for e in EXPERIMENTS],
)
def test_the_loss_falls_as_in_fp32(trained, experiment, card, device):
    hardware = hardware_on(card, experiment)
    if not hardware.gpus:
        pytest.skip("it stays on the CPU")
    if experiment == "finetune":
        pytest.importorskip("timm")
    compiles = hardware.compile and (device == "cpu" or "auto")
    done = trained(experiment, device, hardware.precision, compiles)
    assert done.summary["precision"] == hardware.precision
    assert done.summary["hardware"]["compile"] == hardware.compile or device != "cpu"
    found, expected = (
        each.metrics["train/loss"] for each in (done, trained(experiment, "cpu", "32-true", False))
    )
    fall, expected_fall = (loss[0] - loss[-3:].mean() for loss in (found, expected))
    assert found[0] == pytest.approx(expected[0], rel=0.02)
    assert expected_fall > 0.3
    assert fall == pytest.approx(expected_fall, rel=0.25)
    assert torch.from_numpy(done.predictions.logits).isfinite().all()


def test_the_cards_get_their_own_settings():
    found = [hardware_on(card, "gpu94") for card in CARDS]
    assert [(h.precision, h.compile) for h in found] == [("bf16-mixed", True), ("16-mixed", True)]
