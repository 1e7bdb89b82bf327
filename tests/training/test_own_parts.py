"""Parts that were written for other training loops get what they expect, or are refused."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchvision.transforms import v2

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.data.augment.per_image import apply_transforms
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.optim.optimizers import build_optimizer
from cifar_lab.training.module.optimization import make_scheduler
from tests.helpers import (
    MLP,
    largest_gap,
    own,
    resume,
    struck_like_calm,
    train,
    weights_of,
)
from tests.ideas import Ending
from tests.training.stock import SHAPES, from_config, stock

FLOATS, NORMALIZE = v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)
BRIEF = (*MLP, "trainer.max_steps=1", "data.val_size=0")


def transformed(*transforms, greys=(255, 190, 0)):
    pixels = torch.tensor(greys, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    named = {str(place): transform for place, transform in enumerate(transforms)}
    return apply_transforms(pixels, named, dict.fromkeys(named, torch.arange(len(greys))))


@pytest.mark.parametrize(
    "transforms",
    [
        [v2.Compose([FLOATS, NORMALIZE])],
        [FLOATS, NORMALIZE, v2.RandomErasing()],
        [nn.Sequential(FLOATS, v2.RandomApply([NORMALIZE], p=1e-9))],
        [lambda image: NORMALIZE(image / 255), v2.RandomErasing()],
        [lambda image: image / 127.5 - 1],  # only the last image shows these two
        [lambda image: image / 255 - 0.5],
        [lambda image: image / 255 * math.nan],
    ],
)
def test_normalised_pixels_are_refused(transforms):
    with pytest.raises(CifarLabError, match="Leave Normalize out"):
        transformed(*transforms)


def test_noise_may_carry_pixels_past_black_and_white():
    noisy = transformed(lambda image: image / 255 + 0.25 * torch.randn(image.shape)).float() / 255
    lost = 0.25 / math.sqrt(2 * math.pi)
    assert noisy[[0, 2]].mean((1, 2, 3)).tolist() == pytest.approx([1 - lost, lost], abs=0.01)


class Invert(nn.Module):
    """As kornia's are, it is for batches of floats."""

    __module__ = "kornia.augmentation"

    def forward(self, images):
        if not images.is_floating_point():
            raise TypeError(f"Expected floats, and got {images.dtype}")
        return 1 - images.reshape(-1, *images.shape[-3:])


def test_a_kornia_transform_gets_floats_or_the_message_shows_how():
    def adapted(image):
        return Invert()(image[None] / 255)[0]

    for transform in (Invert(), v2.Compose([Invert()]), adapted):
        assert transformed(transform)[:, 0, 0, 0].tolist() == [0, 65, 255]
    with pytest.raises(CifarLabError, match=r"transform\(image\[None\] / 255\)\[0\]"):
        transformed(lambda image: Invert()(image))


@pytest.mark.parametrize("ending", ["softmax", "sigmoid", "by_hand", "in_eval"])
def test_a_network_that_returns_probabilities_is_refused(tmp_path, ending):
    with pytest.raises(CifarLabError, match="must return logits"):
        train(tmp_path / "run", *own("model", "Ending", ending=ending))
    assert not list(tmp_path.iterdir())
    with pytest.raises(CifarLabError, match="must return logits"):
        stock(max_epochs=1).fit(Classifier(Ending(10, ending)), ImageDataModule("shapes", **SHAPES))


def test_a_subclass_must_return_logits_too_and_log_softmax_gives_some(tmp_path):
    with pytest.raises(CifarLabError, match="Softened returns probabilities"):
        train(tmp_path / "soft", *BRIEF, *own("module", "Softened"))
    ending = own("model", "Ending", ending="log_softmax")
    assert train(tmp_path / "log", *ending, "trainer.max_steps=1").status == "finished"


def rates_of(config):
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in ((2, 2), (2,))]
    scale = 2.0 if config.optimizer.scale_lr else 1.0
    optimizer = build_optimizer(parameters, config.optimizer, scale)
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("kind", ["Bold", "Reticent"])
@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("seed=0", [(0.5, 0.25)]),
        ("+experiment=fast90", [(0.5, 0.25)]),
        ("optimizer=sgd", [(0.5, 0.25)]),
        ("optimizer.lr=0.003 optimizer.weight_decay=0", [(0.003, 0)]),
        ("optimizer.scale_lr=true optimizer.biases.lr=2", [(1, 0.25), (4, 0.25)]),
        ("+experiment=fast90 optimizer.biases.weight_decay=0", [(0.5, 0.25), (0.5, 0)]),
    ],
)
def test_an_optimizer_keeps_the_rates_that_nobody_gave_it(kind, overrides, rates):
    config = compose(*overrides.split(), *own("optimizer", kind))
    assert rates_of(config) == rates


def test_a_rate_counts_for_the_optimizer_beside_it(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "optimizer: {_target_: tests.ideas.Bold, lr: 0.125}"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    for named in ([], own("optimizer", "Bold")):
        assert rates_of(compose("+experiment=mine", *named, config_dir=tmp_path)) == [(0.125, 0.25)]
    adamw = own("optimizer", "torch.optim.AdamW")
    other = ConfigLoader(tmp_path).compose(["+experiment=mine", *adamw])
    assert rates_of(other.config) == [(0.001, 0.01)]
    assert other.notices == ("experiment/mine sets optimizer.lr, which AdamW does not get.",)
    inner = own("optimizer.base_optimizer", "Bold")
    assert rates_of(compose(*own("optimizer", "timm.optim.Lookahead"), *inner)) == [(0.5, 0.25)]
    assert compose(*own("optimizer", "Langevin")).optimizer.lr == 0.003  # it has no default


@pytest.mark.parametrize(
    ("optimizer", "peak", "words"),
    [
        (own("optimizer", "Bold"), 0.5, "peak learning rate 0.5"),
        (own("optimizer", "Reticent"), 0.5, "its own learning rate"),
        (own("optimizer", "Bold", lr=0.003, weight_decay=0), 0.003, "peak learning rate 0.003"),
    ],
)
def test_the_plan_the_schedule_and_a_resume_follow_that_rate(tmp_path, optimizer, peak, words):
    train(tmp_path, *BRIEF, *optimizer, "scheduler=constant", "scheduler.warmup_steps=2")
    longer = resume(tmp_path, optimizer[0], "trainer.max_steps=2")
    assert longer.metrics["lr"].tolist() == pytest.approx([peak / 2, peak])
    assert words in (tmp_path / "train.log").read_text()


TWO_MINDED = (*MLP, *own("optimizer", "TwoMinded"))


def test_an_optimizer_with_modes_is_scored_and_saved_in_eval_and_resumes_exactly(tmp_path):
    often = ("trainer.val_check_interval=2", "evaluation.test_curve=true")
    calm = struck_like_calm(tmp_path, *TWO_MINDED, *often, steps="[3,5]")
    plain = train(tmp_path / "plain", *MLP, *own("optimizer", "torch.optim.SGD", lr=0.01))
    expected = {key: 0.7 * value for key, value in weights_of(plain.path).items()}
    assert largest_gap(weights_of(calm.path), expected) == 0
    torch.testing.assert_close(evaluate(calm.load_model()).logits, calm.predictions.logits)
    assert calm.metrics["test_curve/loss"].iloc[-1] == pytest.approx(calm.summary["test_loss"])
    loaded = Classifier.load_from_checkpoint(calm.path, trust_code=True)
    (scores,) = stock().validate(loaded, ImageDataModule("shapes", **SHAPES), verbose=False)
    assert scores["val/loss"] == pytest.approx(calm.summary["val_loss"])


def test_an_optimizer_with_modes_works_in_a_stock_trainer(tmp_path):
    calm, resumed = from_config(*TWO_MINDED), from_config(*TWO_MINDED)
    plain = from_config(*MLP, *own("optimizer", "torch.optim.SGD", lr=0.01))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    stock(max_epochs=2, callbacks=[saver]).fit(*calm)
    stock(max_epochs=2).fit(*resumed, ckpt_path=tmp_path / "step=3.ckpt")
    stock(max_epochs=2).fit(*plain)
    saved = torch.load(tmp_path / "step=10.ckpt")["state_dict"]
    expected = {key: 0.7 * value for key, value in plain[0].state_dict().items()}
    for weights in (calm[0].state_dict(), resumed[0].state_dict(), saved):
        assert largest_gap(weights, expected) == 0


SPLIT, WEIGHTS = "trainer.accumulate_grad_batches=2", "[1,2,3,4,5,6,7,8,9,10]"
ENTROPY = partial(own, "loss", "torch.nn.CrossEntropyLoss")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*ENTROPY(weight=WEIGHTS), SPLIT], r"loss\.class_weights"),
        ([*own("loss", "torch.nn.NLLLoss", weight=WEIGHTS), "trainer.devices=2"], "class_weights"),
        ([*own("loss", "weighted_loss"), SPLIT], r"loss\.class_weights"),
        ([*ENTROPY(ignore_index=3), SPLIT], r"a 0 in loss\.class_weights"),
        ([*ENTROPY(reduction="sum"), SPLIT], "reduction=mean"),
        ([*own("loss", "torch.nn.MultiMarginLoss", reduction="sum"), SPLIT], "reduction=mean"),
        ([*TWO_MINDED, "trainer.strategy=cpu-multiprocess", "trainer.devices=2"], "strategy=ddp"),
        (own("scheduler", "timm.scheduler.PlateauLRScheduler"), "ReduceLROnPlateau"),
        (own("scheduler", "builtins.id"), "LambdaLR"),
        (
            own("trainer.callbacks.c", "lightning.pytorch.callbacks.OnExceptionCheckpoint"),
            "resume=",
        ),
    ],
)
def test_what_would_go_wrong_is_refused_before_the_run(tmp_path, overrides, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path / "run", *MLP, *overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "overrides",
    [
        ENTROPY(weight=WEIGHTS),
        [*ENTROPY(reduction="sum"), "trainer.strategy=dp", "trainer.devices=2"],
        [*own("loss", "divided_sum"), SPLIT],
    ],
)
def test_a_loss_that_no_split_changes_is_accepted(tmp_path, overrides):
    assert train(tmp_path, *BRIEF, *overrides).status == "finished"


def test_a_stock_trainer_refuses_torchs_class_weights_under_accumulation():
    with pytest.raises(CifarLabError, match="class_weights"):
        stock(max_steps=1, accumulate_grad_batches=2).fit(
            *from_config(*MLP, *ENTROPY(weight=WEIGHTS))
        )


def test_a_timm_scheduler_counts_epochs_as_in_timms_own_loop():
    from timm.scheduler import CosineLRScheduler

    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    scheduler = make_scheduler(partial(CosineLRScheduler, t_initial=3), optimizer, 6, 2, None)
    rates = [scheduler.advance_to(step) or optimizer.param_groups[0]["lr"] for step in range(6)]
    assert rates == pytest.approx([1, 1, 0.75, 0.75, 0.25, 0.25])


def test_a_timm_scheduler_counts_the_planned_steps_and_resumes(tmp_path):
    cosine = own("scheduler", "timm.scheduler.CosineLRScheduler", t_initial="planned_steps")
    calm = struck_like_calm(tmp_path, *MLP, *cosine, "scheduler.warmup_t=2")
    falling = [0.0015 * (1 + math.cos(math.pi * step / 10)) for step in range(2, 10)]
    assert calm.metrics["lr"].tolist() == pytest.approx([0, 0.0015, *falling])


def test_a_runs_saved_config_builds_its_modules_and_names_no_code_untrusted(tmp_path):
    recipe = (*MLP, *own("data.augment.transforms.dim", "dim"), *own("loss", "divided_sum"))
    done = train(tmp_path, *recipe)
    with pytest.raises(CifarLabError, match=r"ideas\.dim\. If you trust"):
        ImageDataModule.from_config(done.config)
    data = ImageDataModule.from_config(done.config, trust_code=True)
    with pytest.raises(CifarLabError, match=r"ideas\.divided_sum\. If you trust"):
        Classifier.from_config(done.config, data)
    model = Classifier.from_config(done.config, data, trust_code=True)
    stock(max_epochs=2).fit(model, data)
    assert largest_gap(model.state_dict(), weights_of(done.path)) == 0
    assert ImageDataModule.from_config({"data": "shapes"}).config == compose("data=shapes")
