import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cifar_lab import sweep
from cifar_lab.data.load import load_dataset
from cifar_lab.data.splits import stratified
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import plots
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.reports.page import write_html
from cifar_lab.runs.reports.terminal import as_text
from tests.helpers import MLP, TINY, own, struck_like_calm, train

DIARY = (*MLP, *own("trainer.callbacks.diary", "Diary"), "evaluation.batch_size=10")
TOP3 = own("metrics.top3", "torchmetrics.Accuracy", top_k=3)


@pytest.fixture(scope="module")
def diary(tmp_path_factory):
    return train(tmp_path_factory.mktemp("diary"), *DIARY, *TOP3, "evaluation.test_curve=true")


def logged(run, column):
    return run.metrics.set_index("step")[column].dropna().to_dict()


def test_each_hook_logs_into_the_row_of_its_step(diary):
    assert logged(diary, "count") == {step: step for step in range(1, 11)}
    assert logged(diary, "epoch started") == {1: 0, 6: 1}
    assert logged(diary, "seen") == {5: 5, 10: 5}
    assert diary.metrics["grad_norm"].gt(0).all()
    assert not [column for column in diary.metrics if "hidden" in column]
    by_epoch = diary.metrics.groupby("epoch")["label_step"].mean().tolist()
    assert list(logged(diary, "label_epoch").values()) == pytest.approx(by_epoch)


def test_evaluation_weighs_uneven_batches_and_keeps_the_test_images_apart(diary):
    dataset = load_dataset(diary.load_model().config.data)
    held_out = dataset.train.labels[stratified(dataset.train.labels, 23)]
    assert diary.summary["val_label"] == pytest.approx(held_out.mean())
    assert diary.summary["test_label"] == pytest.approx(dataset.test.labels.mean())
    assert diary.summary["val_by_metric"] == pytest.approx(held_out.mean())
    assert logged(diary, "test_curve/top3")[10] == diary.summary["test_top3"]
    assert not [key for key in diary.summary if "test_curve" in key]


def test_a_columns_name_stays_text(diary):
    with (diary.path / "metrics.csv").open() as file:
        assert next(csv.reader(file))[-1] == '\'=rare, "odd"'


def test_sparse_rows_lose_no_value_and_repeat_none_after_a_resume(tmp_path):
    recipe = (*DIARY, "trainer.log_every_n_steps=50", "logger=tensorboard")
    calm = struck_like_calm(tmp_path, *recipe, steps="[8]")
    assert calm.metrics["step"].tolist() == [1, 5, 6, 10]
    assert logged(calm, '\'=rare, "odd"') == {10: 7}
    events = EventAccumulator(str(tmp_path / "struck" / "tensorboard")).Reload().Scalars("count")
    assert [(event.step, event.value) for event in events] == [(s, s) for s in (1, 5, 6, 10)]


def logs(hook, column, **options):
    return own("trainer.callbacks.logs", "Logs", hook=hook, column=column, **options)


@pytest.mark.parametrize(
    ("overrides", "figure"),
    [
        (own("module", "AlsoScores", column="test/accuracy"), "test/accuracy"),
        (own("module", "AlsoScores", column="test_loss"), "test/loss"),
        (logs("on_test_end", "calibration_error"), "test/calibration_error"),
        (logs("on_test_batch_end", "test_images", by_logger=True), "test/images"),
        (logs("on_train_batch_end", "val/loss"), "val/loss"),
        ([*logs("on_validation_batch_end", "val_top3"), *TOP3], "val/top3"),
        (logs("on_train_epoch_end", "train/epoch_loss"), "train/epoch_loss"),
        (logs("on_train_epoch_end", "test_curve/accuracy"), "test_curve/accuracy"),
        ([*logs("on_train_batch_end", "train/loss"), *own("module", "Bare")], "train/loss"),
    ],
)
def test_nobody_adds_to_a_built_in_figure(tmp_path, overrides, figure):
    with pytest.raises(CifarLabError, match=f"{figure} is a built-in figure"):
        train(tmp_path, *MLP, "trainer.max_steps=1", *overrides)


def test_a_step_that_replaces_the_built_in_one_gives_its_figures(tmp_path):
    module = own("module", "AlsoScores", column="test/accuracy", replaces=True)
    done = train(tmp_path, *MLP, "trainer.max_steps=1", *module, *logs("on_train_start", "loss"))
    assert done.summary["test_accuracy"] == 0.75


def test_the_lr_column_is_the_optimizers(tmp_path):
    done = train(tmp_path, *MLP, "scheduler=constant", *own("trainer.callbacks.set", "SetRate"))
    assert done.metrics["lr"][:4].tolist() == [0.003, 0.003, 0.125, 0.003]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("grad_norm", lambda run: run.metrics["grad_norm"].iloc[-1]),
        ("val/top3", lambda run: run.summary["val_top3"]),
        ("test_top3", lambda run: run.summary["test_top3"]),
        ("test_calibration_error", lambda run: run.predictions.calibration().expected_error),
    ],
)
def test_any_column_or_test_metric_is_compared_and_plotted(diary, metric, expected):
    comparison = compare(load_runs(diary.path), metric)
    assert comparison.table["mean"][0] == pytest.approx(expected(diary))
    assert as_text(comparison).startswith(metric)
    assert metric in plots.metric(comparison).axes[0].get_xlabel()


def test_any_column_has_a_curve(diary, tmp_path):
    comparison = compare(load_runs(diary.path), "grad_norm")
    for figure in (plots.run_curves(diary, "grad_norm"), plots.curves(comparison, "grad_norm")):
        assert list(figure.axes[0].lines[0].get_ydata()) == list(diary.metrics["grad_norm"])
    write_html(comparison, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count('alt="curves"') == 2
    for mistake in (
        lambda: compare(load_runs(diary.path), "gradnorm"),
        lambda: plots.run_curves(diary, "gradnorm"),
    ):
        with pytest.raises(CifarLabError, match="Did you mean grad_norm"):
            mistake()


def test_a_search_goes_by_any_validation_metric_in_its_direction(tmp_path, capsys):
    search = (*TINY, *MLP, "optimizer.lr=tag(log,interval(1e-5,1e-2))", "search.trials=2")
    hinge = own("metrics.hinge", "torchmetrics.HingeLoss")
    sweep(*search, *hinge, "search.metric=val/hinge", f"hydra.sweep.dir={tmp_path}")
    found = load_runs(tmp_path)["val_hinge"]
    assert found.nunique() == 2
    assert f"Best val/hinge of 2 trials: {found.min():.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["search.metric=test_accuracy"], "search.metric=test_accuracy is not allowed"),
        (["search.metric=val_top3"], "There is no search.metric val_top3"),
        (["search.metric=val_m", *own("metrics.m", "mean_margin")], r"Set search\.direction"),
        (own("loss", "torch.nn.NLLLoss", gamma=2), r"no setting loss\.gamma"),
    ],
)
def test_a_sweep_that_cannot_work_does_not_start(tmp_path, overrides, message):
    with pytest.raises(CifarLabError, match=message):
        sweep(*TINY, "optimizer.lr=interval(0.1,1)", *overrides, f"hydra.sweep.dir={tmp_path}/s")
    assert not list(tmp_path.iterdir())
