import subprocess
import sys

import pytest
import torch
from scipy import stats
from torchmetrics.functional import classification

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import plots
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.directory import locked
from cifar_lab.runs.reports.terminal import as_text


def test_analysis_needs_no_torch_and_a_report_in_the_terminal_no_matplotlib(original):
    code = (
        "import sys, cifar_lab.sweeps, cifar_lab.report\n"
        f"sys.argv[1:] = [{str(original.path)!r}]; cifar_lab.report.main()\n"
        "assert 'matplotlib' not in sys.modules\n"
        "from cifar_lab.runs import compare, load_runs, plots\n"
        f"plots.mistakes(compare(load_runs({str(original.path)!r})).baseline.runs[0])\n"
        "print({'torch', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\nset()\n")


def test_every_run_appears_with_its_status(copy, tmp_path):
    copy()
    copy(status="failed", error="it broke")
    alive, _killed = copy(status="running"), copy(status="running")
    (copy() / "summary.json").write_text('{"format_ver')
    (copy() / "config.yaml").write_text("- [")
    (copy() / "summary.json").unlink()
    copy(data=7)
    with locked(alive):
        runs = load_runs(tmp_path, alive)
    assert (
        list(runs["status"]) == ["finished", "failed", "running", "interrupted"] + ["damaged"] * 4
    )
    assert sum("Left out" in note for note in compare(runs).notes) == 7


@pytest.mark.filterwarnings("error")
def test_a_column_is_added_and_compared_without_a_warning(original):
    runs = load_runs(original.path)
    runs["test_error"] = 1 - runs["test_accuracy"]
    assert list(compare(runs, "test_error").table["mean"]) == [
        1 - original.summary["test_accuracy"]
    ]


def test_groups_are_compared_pair_by_pair(copy, tmp_path):
    scores = {0.1: [0.80, 0.85, 0.90], 0.02: [0.81, 0.861, 0.909], 0.3: [0.83, 0.82, 0.90]}
    for lr, by_seed in scores.items():
        for seed, score in enumerate(by_seed):
            copy({"optimizer.lr": lr, "seed": seed}, test_accuracy=score)
    table = compare(load_runs(tmp_path), baseline="optimizer.lr=1e-1").table
    assert list(table["optimizer.lr"]) == ["0.02", "0.1", "0.3"]
    assert list(table["verdict"]) == ["higher", "baseline", "within noise"]
    interval = stats.ttest_rel(scores[0.02], scores[0.1]).confidence_interval()
    assert tuple(table.loc[0, ["difference_low", "difference_high"]]) == pytest.approx(interval)
    with pytest.raises(CifarLabError, match="matches 0 groups"):
        compare(load_runs(tmp_path), baseline="optimizer.lr=7")


def test_one_seed_cannot_tell_however_often_it_is_repeated(copy, tmp_path):
    for name in ("adam", "adam", "sgd", "sgd"):
        copy({"optimizer.name": name, "optimizer.lr": len(name)}, test_accuracy=len(name) / 10)
    comparison = compare(load_runs(tmp_path))
    assert (list(comparison.table["n"]), comparison.settings) == ([1, 1], ["optimizer.name"])
    for words in ("cannot tell", "no new evidence", "along with the settings shown: optimizer.lr"):
        assert words in as_text(comparison)


def test_other_data_is_kept_apart(copy, original, tmp_path):
    other = original.summary["data"] | {"fingerprint": {"train": "f" * 64, "test": "f" * 64}}
    other["test_set"] = "f" * 64
    for seed in range(2):
        copy({"seed": seed})
        copy({"seed": seed}, data=other)
    comparison = compare(load_runs(tmp_path))
    assert list(comparison.table["verdict"]) == ["baseline", "other data"]
    assert "not all scored on the same data" in as_text(comparison)


def test_runs_for_which_auto_meant_different_precisions_are_kept_apart(copy, tmp_path):
    for precision in ("32-true", "bf16-mixed"):
        copy({"trainer.precision": "auto"}, precision=precision)
    comparison = compare(load_runs(tmp_path))
    assert comparison.settings == ["precision"]
    assert "trainer.precision=auto differed" in as_text(comparison)


def test_error_analysis_is_torchmetrics(original):
    predictions = original.predictions
    given = (
        torch.from_numpy(predictions.logits).softmax(1),
        torch.from_numpy(predictions.labels),
        10,
    )
    assert (
        predictions.confusion() == classification.multiclass_confusion_matrix(*given).numpy()
    ).all()
    by_class = classification.multiclass_accuracy(*given, average=None)
    assert list(predictions.accuracy_by_class().values()) == pytest.approx(by_class.tolist())
    error = classification.multiclass_calibration_error(*given, n_bins=15).item()
    assert predictions.calibration().expected_error == pytest.approx(error, abs=1e-5)
    assert predictions.loss == pytest.approx(original.summary["test_loss"])


def test_many_groups_keep_a_short_legend(copy, tmp_path):
    for number in range(14):
        copy({"optimizer.lr": number + 1}, test_accuracy=number / 14)
    (legend,) = plots.curves(compare(load_runs(tmp_path))).legends
    assert legend.get_title().get_text() == "optimizer.lr"
    names = [text.get_text() for text in legend.get_texts()]
    assert names == ["1", *map(str, range(7, 15)), "the other 5"]


def test_nothing_to_report_is_an_error(tmp_path):
    with pytest.raises(CifarLabError, match="no finished run"):
        compare(load_runs(tmp_path))
    with pytest.raises(CifarLabError, match="not a directory"):
        load_runs(tmp_path / "nowhere")


def test_runs_whose_file_of_labels_changed_are_not_taken_for_repeats(copy, original, tmp_path):
    for content in "ab":
        data = original.summary["data"] | {"selection": content * 64}
        copy({"data.labels": "/fixed.csv"}, data=data)
    comparison = compare(load_runs(tmp_path))
    assert (comparison.settings, list(comparison.table["n"])) == (["selection"], [1, 1])
    assert "data.labels changed between runs" in " ".join(comparison.notes)


def test_a_setting_that_explains_the_selection_is_shown_alone(copy, original, tmp_path):
    copy()
    copy({"data.subset": 0.5}, data=original.summary["data"] | {"selection": "a" * 64})
    on_test, on_val = (compare(load_runs(tmp_path), m) for m in ("test_accuracy", "val_accuracy"))
    assert (on_test.settings, len(on_test.notes)) == (["data.subset"], 1)  # that of the one seed
    assert "not all validated on the same set" in " ".join(on_val.notes)


def test_a_head_start_from_trained_weights_is_said(copy, tmp_path):
    copy({"name": "scratch"})
    copy({"name": "tuned", "init_from": "old.pth"})
    copy({"name": "timm", "optimizer.lr": 1}, outside_data="the published weights of x")
    said = [note for note in compare(load_runs(tmp_path)).notes if "started from" in note]
    assert sorted(note.rpartition(", which")[0] for note in said) == [
        "name=timm started from outside data, through the published weights of x",
        "name=tuned started from the trained weights in old.pth",
    ]


def test_cross_validation_gets_its_mean_for_each_setting(copy, tmp_path):
    for lr, by_fold in {1: [0.5, 0.6, 0.7], 2: [0.8, 0.9, None]}.items():
        for fold, score in enumerate(by_fold):
            copy({"optimizer.lr": lr, "data.folds": 3, "data.fold": fold}, val_accuracy=score)
    notes = compare(load_runs(tmp_path), "val_accuracy").notes
    assert [note for note in notes if note.startswith("Over")] == [
        "Over 3 folds, optimizer.lr=1 has a mean of 60.00 and a deviation of 10.00.",
        "Over 2 folds, optimizer.lr=2 has a mean of 85.00 and a deviation of 7.07.",
    ]
