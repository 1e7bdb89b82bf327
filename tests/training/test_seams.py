import shutil

import pytest
import torch
import yaml
from pandas.testing import assert_frame_equal
from torch.optim import lr_scheduler
from torchmetrics.functional.classification import multiclass_accuracy

from benchmarks.differences import differences
from cifar_lab import Classifier
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.inference.evaluation import evaluate, evaluation_text, own_metrics
from cifar_lab.runs import plots
from cifar_lab.runs.model import load_model
from tests.helpers import (
    MLP,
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

SCHEDULERS = "torch.optim.lr_scheduler"
PHASES = f"[{{_target_:{SCHEDULERS}.LinearLR}},{{_target_:{SCHEDULERS}.CosineAnnealingLR}}]"
SEAMS = {
    "loss": [
        *own("loss", "TemperedLoss"),
        *own(
            "loss.inner", "torch.nn.functional.cross_entropy", _partial_=True, label_smoothing=0.1
        ),
        "data.augment.mixup=1",
    ],
    "optimizer": own("optimizer", "Langevin", lr=0.01, noise=0.1),
    "scheduler": own("scheduler", f"{SCHEDULERS}.SequentialLR", schedulers=PHASES, milestones=[4]),
    "plateau": [
        *own("scheduler", f"{SCHEDULERS}.ReduceLROnPlateau", patience=1, threshold=0.9),
        "trainer.val_check_interval=2",
    ],
    "transform": [
        *own("data.augment.transforms.erase", "torchvision.transforms.v2.RandomErasing"),
        *own("data.augment.transforms.speckle", "speckle", spread=0.1),
    ],
    "metric": [
        *own("metrics.top3", "torchmetrics.Accuracy", top_k=3),
        *own("metrics.margin", "mean_margin"),
    ],
    "module": [*own("module", "Curriculum", growth=1.5), "average.decay=0.5"],
    "callback": own("trainer.callbacks.diary", "Diary"),
    "record": ["data.record_examples=true"],
    "step": [
        *own("module", "Consistent"),
        *own("data.views.strong.transforms.speckle", "speckle", spread=0.1),
        *("data.views.strong.flip=alternating", "data.views.mixed.cutmix=1"),
        *("data.hard_examples.passes=2", "data.record_examples=true"),
    ],
    "no classifier": [
        *own("module", "Twins"),
        *own("model", "Encoder"),
        "data.views.second.cutout=8",
    ],
}
_RIVALS = ("scheduler", "step", "no classifier")  # another seam has their setting
EVERY_SEAM = [word for name, words in SEAMS.items() if name not in _RIVALS for word in words]
IN_DOUBLE = (*MLP, "trainer.precision=64")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stock"), *IN_DOUBLE)


@pytest.fixture(scope="module")
def with_every_seam(tmp_path_factory):
    return train(tmp_path_factory.mktemp("every"), *IN_DOUBLE, *EVERY_SEAM)


@pytest.mark.parametrize("seam", SEAMS)
@pytest.mark.slow
def test_a_seam_learns_the_same_on_two_ranks_with_accumulation_and_a_kill(tmp_path, stock, seam):
    plain = train(tmp_path / "plain", *IN_DOUBLE, *SEAMS[seam])
    split = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")
    kill = ("trainer.checkpoint_every_seconds=0", *probe("Signal", steps="[8]", name="SIGKILL"))
    with pytest.raises(CifarLabError, match="killed by SIGKILL"):
        train(tmp_path / "struck", *IN_DOUBLE, *SEAMS[seam], *split, *kill)
    assert checkpoint_of(tmp_path / "struck")["global_step"] == 7
    struck = resume(tmp_path / "struck", TRUST, "trainer.callbacks.Signal._target_=null")
    assert largest_gap(weights_of(struck.path), weights_of(plain.path)) < 1e-10
    assert differences(struck.path, plain.path, tolerance=1e-6) == []  # scores are in fp32
    if "data.record_examples=true" in SEAMS[seam]:
        assert_frame_equal(struck.examples, plain.examples, atol=1e-6)
    assert differences(plain.path, stock.path, tolerance=1e-6), "the seam changed nothing"


def test_every_seam_at_once_resumes_bit_for_bit(tmp_path, with_every_seam):
    interrupt(tmp_path, *IN_DOUBLE, *EVERY_SEAM, steps="[3,4,5,9]")
    for _ in range(3):
        with pytest.raises(Interrupted):
            resume(tmp_path, TRUST)
    assert differences((resumed := resume(tmp_path, TRUST)).path, with_every_seam.path) == []
    assert resumed.examples.equals(with_every_seam.examples)


def test_every_seam_works_under_dp_and_hogwild(tmp_path, with_every_seam):
    recipe = (*IN_DOUBLE, *EVERY_SEAM, "trainer.devices=2")
    spread = train(tmp_path / "dp", *recipe, "trainer.strategy=dp")
    assert differences(spread.path, with_every_seam.path, tolerance=1e-6) == []
    hogwild = train(tmp_path / "hogwild", *recipe, "trainer.strategy=cpu-multiprocess")
    same = ["step", "lr", "odd_step", "odd_epoch", "label_step", "val/label"]
    assert hogwild.metrics[same].round(9).equals(with_every_seam.metrics[same].round(9))
    assert hogwild.examples.isna().equals(with_every_seam.examples.isna())


@pytest.mark.parametrize(
    "path",
    [
        ("state_dict", "average.head.bias"),
        ("state_dict", "loss.temperature"),
        ("optimizer_states", 0, "state", 1, "first"),
        ("optimizer_states", 0, "param_groups", 0, "updates"),
        ("lr_schedulers", 0, "scheduler", "best"),
        ("callbacks", "Diary", "seen"),
        ("cifar_lab", "progress", "best_val_accuracy"),
    ],
)
@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_the_comparison_finds_a_planted_difference(tmp_path, with_every_seam, path, tolerance):
    copy = shutil.copytree(with_every_seam.path, tmp_path / "copy")
    assert differences(copy, with_every_seam.path, tolerance) == []
    holder = checkpoint = checkpoint_of(copy)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] += 1e-5
    torch.save(checkpoint, copy / "checkpoints" / "last.ckpt")
    table = copy / "metrics.csv"
    table.write_text(table.read_text().replace("\n1,1,0.01,", "\n1,1,0.01001,"))
    (in_checkpoint, in_table) = differences(copy, with_every_seam.path, tolerance)
    assert (in_checkpoint.split()[-1], in_table) == (path[-1], "metrics.csv")


def test_the_plan_names_every_seam(with_every_seam):
    log = (with_every_seam.path / "train.log").read_text()
    for words in ("TemperedLoss", "Langevin, noise 0.1", "ReduceLROnPlateau, patience 1"):
        assert words in log
    for words in ("erase: RandomErasing", "top3: Accuracy, top_k 3", "Curriculum, growth 1.5"):
        assert words in log


@pytest.mark.parametrize(
    ("built_in", "by_target"),
    [
        (
            ("optimizer=sgd", "optimizer.lr=0.01", "optimizer.biases.lr=0.1"),
            own(
                "optimizer",
                "torch.optim.SGD",
                lr=0.01,
                momentum=0.9,
                weight_decay=5e-4,
                biases="{lr:0.1}",
            ),
        ),
        (
            ["loss.label_smoothing=0.2"],
            own("loss", "torch.nn.functional.cross_entropy", label_smoothing=0.2),
        ),
        (
            ["scheduler.cycle_momentum=true"],
            own("scheduler", f"{SCHEDULERS}.OneCycleLR", max_lr=0.003),
        ),
        ([], own("module", "Bare")),
        ([], own("module", "ByHand")),
    ],
)
def test_a_built_in_choice_equals_the_same_by_target(tmp_path, built_in, by_target):
    runs = [
        train(tmp_path / name, *IN_DOUBLE, "average.decay=0.5", *words)
        for name, words in (("built-in", built_in), ("target", by_target))
    ]
    assert largest_gap(*(weights_of(run.path) for run in runs)) < 1e-10
    for column in ("lr", "train/loss"):
        assert runs[0].metrics[column].tolist() == pytest.approx(runs[1].metrics[column].tolist())


def rates_of(make, steps, values=None):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.003)
    scheduler, rates = make(optimizer), []
    for step in range(1, steps + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if values is None:
            scheduler.step()
        elif step in values:
            scheduler.step(values[step])
    return rates


def test_a_scheduler_asks_for_the_planned_steps_and_is_replanned_with_the_budget(tmp_path):
    linear = own("scheduler", f"{SCHEDULERS}.PolynomialLR", total_iters="planned_steps")
    train(tmp_path, *MLP, *linear)
    used = resume(tmp_path, TRUST, "trainer.max_epochs=3").metrics["lr"].tolist()
    short, long = (rates_of(lambda o, n=n: lr_scheduler.PolynomialLR(o, n), n) for n in (10, 15))
    assert used == pytest.approx(short + long[10:])


def test_a_scheduler_follows_any_validation_metric(tmp_path):
    settings = {"mode": "max", "patience": 0, "threshold": 1.0, "threshold_mode": "abs"}
    plateau = own("scheduler", f"{SCHEDULERS}.ReduceLROnPlateau", monitor="val/top3", **settings)
    done = train(tmp_path, *MLP, *SEAMS["metric"], *plateau, "trainer.val_check_interval=3")
    seen = done.metrics.set_index("step")["val/top3"].dropna().to_dict()
    expected = rates_of(lambda o: lr_scheduler.ReduceLROnPlateau(o, **settings), 10, seen)
    assert done.metrics["lr"].tolist() == pytest.approx(expected)
    assert len(set(expected)) == 3


def test_a_metric_is_torchmetrics_own_in_the_summary_and_in_evaluate(with_every_seam, capsys):
    predictions, summary = with_every_seam.predictions, with_every_seam.summary
    logits, labels = torch.from_numpy(predictions.logits), torch.from_numpy(predictions.labels)
    expected = multiclass_accuracy(logits, labels, 10, average="micro", top_k=3).item()
    assert summary["test_top3"] == expected
    assert summary["val_top3"] == pytest.approx(with_every_seam.metrics["val/top3"].iloc[-1])
    model = load_model(with_every_seam.path)  # the network is ours, so this needs no trust
    assert own_metrics(model, trust_code=False) == {}
    assert "--trust-code" in capsys.readouterr().out
    assert f"{expected:.4g}" in evaluation_text(evaluate(model), own_metrics(model, True))


def test_indices_are_those_of_the_datas_files(with_every_seam):
    dataset = load_dataset(load_model(with_every_seam.path).config.data)
    assert (dataset.train.index % 10 == dataset.train.labels).all()  # how shapes are drawn
    assert with_every_seam.metrics["odd_step"][:5].sum() == with_every_seam.metrics["odd_epoch"][4]


def test_a_subclass_with_its_own_forward_is_what_gets_loaded(tmp_path):
    done = train(tmp_path, *MLP, *own("module", "Doubled"), "average.decay=0.5")
    with pytest.raises(CifarLabError, match=r"tests\.ideas\.Doubled"):
        done.load_model()
    again = evaluate(done.load_model(trust_code=True))
    torch.testing.assert_close(again.logits, done.predictions.logits)


def test_a_subclass_that_changes_the_network_is_averaged_and_loaded_as_changed(tmp_path):
    done = train(tmp_path, *MLP, *own("module", "Surgeon", scale=0.9), "average.decay=0.001")
    with pytest.raises(CifarLabError, match=r"tests\.ideas\.Surgeon"):
        done.load_model()
    for weights in ("final", "last"):  # which are nearly the same here
        again = evaluate(done.load_model(weights, trust_code=True))
        torch.testing.assert_close(again.logits, done.predictions.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "seam",
    [
        own("module", "OwnOptimizer"),
        own("module", "ByHand"),
        [
            *own("optimizer", "timm.optim.Lookahead", k=2),
            *own("optimizer.base_optimizer", "torch.optim.RAdam"),
        ],
        [
            *own("loss", "torch.nn.CrossEntropyLoss", weight=str(list(range(10))).replace(" ", "")),
            *("trainer.precision=bf16-true", "trainer.emulate_precision=true"),
        ],
    ],
)
def test_other_common_ways_resume_bit_for_bit(tmp_path, seam):
    calm = struck_like_calm(tmp_path, *MLP, *seam)
    log = (calm.path / "train.log").read_text()
    assert ("its own configure_optimizers" in log) == ("OwnOptimizer" in seam[0])


def test_no_saved_file_gets_round_the_trust_check(tmp_path, stock):
    directory = shutil.copytree(stock.path, tmp_path / "run")
    marks = {"_target_": "tests.ideas.touch", "name": str(tmp_path / "mark")}
    checkpoint = checkpoint_of(directory)
    checkpoint["cifar_lab"]["needs_module"] = True
    checkpoint["cifar_lab"]["config"]["loss"] = marks
    torch.save(checkpoint, directory / "checkpoints" / "last.ckpt")
    hidden = {"_target_": "cifar_lab.Classifier", "x": marks, "x._target_": "cifar_lab.Classifier"}
    (directory / "config.yaml").write_text(
        yaml.safe_dump(stock.config | {"module": hidden}, sort_keys=False)
    )
    for load in (load_model, resume):
        with pytest.raises(CifarLabError, match=r"tests\.ideas\.touch\. If you trust"):
            load(directory)
    assert not (tmp_path / "mark").exists()


def test_saved_targets_need_trust_at_any_depth(tmp_path, with_every_seam):
    for load in (resume, Classifier.load_from_checkpoint):
        with pytest.raises(CifarLabError, match=r"torch\.nn\.functional\.cross_entropy.*trust"):
            load(with_every_seam.path)
    with pytest.raises(CifarLabError, match=r"tests\.ideas\.speckle"):
        plots.augmentation(with_every_seam)
    assert plots.augmentation(with_every_seam, trust_code=True).axes
    model = Classifier.load_from_checkpoint(with_every_seam.path, trust_code=True)
    assert (type(model).__name__, model.weight) == ("Curriculum", 2.25)


@pytest.mark.parametrize(
    "change",
    [
        "loss.inner.label_smoothing=0",
        "optimizer.noise=1",
        "optimizer=adam",
        "loss=cross_entropy",
        "module._target_=null",
        "scheduler.patience=5",
        "data.augment.transforms.erase._target_=null",
        "metrics.top3.top_k=2",
        "module.growth=1",
        "data.views.second.cutout=8",
        "data.record_examples=false",
    ],
)
def test_a_seam_is_part_of_the_recipe(with_every_seam, change):
    with pytest.raises(CifarLabError, match="would change its recipe"):
        resume(with_every_seam.path, TRUST, change)


PLATEAU = own("scheduler", f"{SCHEDULERS}.ReduceLROnPlateau")
CROP = "torchvision.transforms.v2.CenterCrop"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (own("loss", "nowhere.Loss"), r"loss\._target_=nowhere\.Loss: there is no nowhere"),
        (own("optimizer", "torch.optim.RMSProp"), r"optimizer\._target_.*Did you mean RMSprop"),
        (own("optimizer", "torch.optim.RMSprop", alpah=1), r"Did you mean optimizer\.alpha"),
        (own("optimizer", "torch.optim.RMSprop", alpha=-1), r"optimizer\.alpha=-1: Invalid"),
        (own("optimizer", "torch.optim.Rprop", weight_decay=0.1), "has no weight decay"),
        (own("optimizer", "builtins.len"), "must make a torch optimizer"),
        (own("scheduler", f"{SCHEDULERS}.StepLR"), r"Set scheduler\.step_size"),
        ([*PLATEAU, "data.val_size=0"], "needs validation images"),
        ([*PLATEAU, "scheduler.monitor=test_curve/loss"], r"scheduler\.monitor=test_curve"),
        (own("loss", "torch.nn.CrossEntropyLoss", reduction="none"), r"loss\._target_.*\(4,\)"),
        (own("loss", "torch.nn.MSELoss"), r"loss\._target_=torch\.nn\.MSELoss cannot take"),
        ([*own("loss", "torch.nn.NLLLoss"), "data.augment.mixup=1"], "class probabilities"),
        (own("loss", "detached_loss"), "no gradient"),
        ([*own("loss", "TemperedLoss"), *own("loss.inner", "a.b")], r"loss\.inner\._target_"),
        (own("module", "Unreduced"), r"compute_loss of module\._target_.*shape \(4,\)"),
        (own("optimizer", "torch.optim.SparseAdam"), "SparseAdam cannot take a step"),
        (own("optimizer", "Deaf"), "must call its `closure`"),
        (own("optimizer", "Langevin", noise=0, weight_decay=0.1), "has no weight decay"),
        (own("scheduler", f"{SCHEDULERS}.StepLR", step_size=1, monitor="val/loss"), "no metric"),
        (["module.rho=1"], r"Set module\._target_ too"),
        (own("module", "Forgetful"), r"\*\*kwargs"),
        (own("module", "Tutorial"), "must be a subclass of cifar_lab.Classifier"),
        (own("module", "Curriculum", growth=1, grwoth=1), r"module\.grwoth"),
        (own("metrics.each", "torchmetrics.Recall", average="none"), r"metrics\.each.*one number"),
        (own("metrics.top", "torchmetrics.Accuracy", top_k=11), r"metrics\.top\.top_k=11"),
        (own("metrics.loss", "mean_margin"), "Use another name"),
        (["metrics.top5.top_k=5"], r"metrics\.top5\._target_ must be"),
        (own("data.augment.transforms.crop", CROP, size=8), r"transforms\.crop.*\(3, 8, 8\)"),
        (own("data.augment.transforms.t", "torchvision.transforms.ToTensor"), r"transforms\.t "),
        (own("data.augment.transforms.t", "too_bright"), "Divide by 255"),
        (own("module", "Slipping", slip="alone"), r"must return \(loss, logits\)"),
        (own("module", "Slipping", slip="unreduced"), r"compute_step of module.*shape \(4,\)"),
        (own("module", "Slipping", slip="doubled"), r"compute_step must give.*shape \(8, 10\)"),
        (
            [*own("module", "Slipping", slip="side_head"), *own("model", "Encoder")],
            r"forward must give a logit for each class.*shape \(4, 7\)",
        ),
        (
            [*own("module", "Slipping", slip="none"), "data.record_examples=true"],
            "data.record_examples got no logits",
        ),
        (own("data.views.a.transforms.t", "too_bright"), r"data\.views\.a\.transforms\.t must"),
        (["data.views.a.cutout=40"], r"data\.views\.a\.cutout can be 32"),
        (["data.views.a.cutuot=4"], r"Did you mean data\.views\.a\.cutout"),
        ([*own("loss", "__main__.Loss"), "trainer.devices=2"], "a file of its own"),
    ],
)
def test_a_mistake_names_its_setting_and_leaves_no_directory(
    tmp_path, monkeypatch, overrides, message
):
    monkeypatch.setattr("__main__.Loss", torch.nn.CrossEntropyLoss, raising=False)
    with pytest.raises(CifarLabError, match=message) as caught:
        train(tmp_path / "run", *MLP, *overrides)
    assert len(str(caught.value).splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "kind"),
    [("broken_loss", KeyError), ("BrokenConstructor", ValueError), ("unsound.x", ImportError)],
)
def test_an_error_in_the_users_own_code_keeps_its_traceback(tmp_path, monkeypatch, target, kind):
    (tmp_path / "unsound.py").write_text("import a_planted_bug")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kind, match="a.planted.bug") as caught:
        train(tmp_path / "run", *MLP, *own("loss", target))
    assert caught.traceback[-1].path.name in ("ideas.py", "unsound.py")
    assert not (tmp_path / "run").exists()
