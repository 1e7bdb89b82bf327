import csv
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import yaml
from scipy import stats
from torchmetrics.functional import classification

from cifar_lab.config.settings import assign
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import compare, load_runs, plots
from cifar_lab.runs.directory import locked
from cifar_lab.runs.report import as_text
from cifar_lab.runs.statistics import difference, estimate
from tests.helpers import MLP, command, train


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), *MLP)


@pytest.fixture
def copy(original, tmp_path):
    """Copies of a real run, with other settings and scores written in."""

    def make(settings=None, **figures):
        path = tmp_path / "runs" / f"{len(list(tmp_path.glob('runs/*'))):02}"
        shutil.copytree(original.path, path, ignore=shutil.ignore_patterns("*.ckpt"))
        config = yaml.safe_load((path / "config.yaml").read_text())
        for key, value in (settings or {}).items():
            assign(config, key, value)
        (path / "config.yaml").write_text(yaml.safe_dump(config))
        (path / "summary.json").write_text(json.dumps(original.summary | figures))
        return path

    return make


def test_importing_needs_neither_torch_nor_lightning(original):
    code = (
        "import sys; from cifar_lab.runs import compare, load_runs, plots\n"
        f"plots.mistakes(compare(load_runs({str(original.path)!r})).baseline.runs[0])\n"
        "print({'torch', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("n", [2, 3, 10])
def test_statistics_are_scipys(n):
    a, b = np.random.RandomState(n).normal(0.9, [[0.01], [0.03]], (2, n))
    for found, expected in (
        (estimate(a), stats.ttest_1samp(a, 0)),
        (difference(dict(enumerate(a)), dict(reversed(list(enumerate(b))))), stats.ttest_rel(a, b)),
        (
            difference(dict(enumerate(a)), dict(enumerate(b, 50))),
            stats.ttest_ind(a, b, equal_var=False),
        ),
    ):
        assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval(0.95)))
    assert estimate(a).deviation == pytest.approx(stats.tstd(a))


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


def test_the_report_keeps_names_as_text(copy, tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", r"$\broken{$"]
    for name in names:
        copy({"model.name": name})
    page, table = tmp_path / "report.html", tmp_path / "report.csv"
    done = command("cifar_lab.report", tmp_path / "runs", "--html", page, "--csv", table)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(name in done.stdout for name in names)
    cells = {row["model.name"] for row in csv.DictReader(table.read_text().splitlines())}
    assert cells == {names[0], "'=1+1", names[2]}
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert names[0] in texts
    assert "script" not in dict(tags)
    assert [a["src"][:14] for _, a in tags if "src" in a or "href" in a] == ["data:image/png"] * 10


def test_nothing_to_report_is_an_error(tmp_path):
    with pytest.raises(CifarLabError, match="no finished run"):
        compare(load_runs(tmp_path))
    with pytest.raises(CifarLabError, match="not a directory"):
        load_runs(tmp_path / "nowhere")
