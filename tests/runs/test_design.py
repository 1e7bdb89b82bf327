"""Reports that know a sweep's design: curves, tuning, stored evaluations, and the list of runs."""

import csv
import json
import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from scipy import stats

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import as_latex, as_markdown, compare, load_run, load_runs, plots
from cifar_lab.runs.analysis.rounds import Rule
from cifar_lab.runs.directory import locked, update_summary
from cifar_lab.runs.evaluations import Question, Scored, StoredEvaluation, write_evaluation
from cifar_lab.runs.reports.listing import list_runs
from cifar_lab.runs.reports.terminal import as_text
from tests.helpers import MLP, ROOT, in_process, snapshot, train
from tests.project import LOSS, edit

LR, DECAY = "optimizer.lr", "optimizer.weight_decay"
# By rate, the validation and the test accuracy. They disagree, so a look at the test would show.
GRID = {
    "adam": {0.001: (0.5, 0.9), 0.01: (0.7, 0.6), 0.1: (0.6, 0.8)},
    "sgd": {0.03: (0.4, 0.9), 0.3: (0.5, 0.8), 3: (0.8, 0.7)},
}


@pytest.fixture
def grid(copy, tmp_path):
    for name, by_rate in GRID.items():
        for lr, (val, test) in by_rate.items():
            for seed in range(2):
                scores = {"val_accuracy": val, "val_loss": val, "test_accuracy": test + seed / 100}
                copy({"optimizer.name": name, LR: lr, "seed": seed}, **scores)
    return load_runs(tmp_path)


def store(path, name, accuracy, **arguments):
    question = Question(scorer="pgd", arguments=arguments)
    state = Scored.now(path, load_run(path).summary, "final")
    results = {"accuracy": accuracy}
    stored = StoredEvaluation(question=question, results=results, images=10**6, data="a", run=state)
    write_evaluation(path, name, stored)


def test_each_arm_is_tuned_on_validation_and_an_edge_is_warned_of(grid):
    comparison = compare(grid, tune=LR)
    table = comparison.table
    assert (list(table[LR]), list(table["tried"])) == (["0.01", "3"], [3, 3])
    assert list(table["mean"]) == pytest.approx([0.605, 0.705])
    assert (list(table["at_edge"]), comparison.comparisons) == (["", LR], 1)
    (warning,) = (note for note in comparison.notes if "edge" in note)
    assert re.search(r"of optimizer.name=sgd, 3, .* Try higher", warning)
    by_loss = compare(grid, "val_loss", tune=[LR, "data.batch_size"], tune_by="val_loss")
    assert list(by_loss.table[LR]) == ["0.001", "0.03"]
    assert sum("Try lower" in note for note in by_loss.notes) == 2
    assert "optimistic" in as_text(by_loss)
    assert "tried at 2 to 3 values" in as_markdown(compare(grid[grid[LR] != 3], tune=LR))


def test_tuning_never_falls_back_on_the_test_set(grid):
    with pytest.raises(CifarLabError, match="chosen on validation"):
        compare(grid, tune=LR, tune_by="test_accuracy")
    tied = compare(grid.assign(val_accuracy=0.5, test_accuracy=range(len(grid))), tune=LR)
    assert list(tied.table[LR]) == ["0.001", "0.03"]
    grid.loc[0, "val_loss"] = float("nan")  # it diverged, and the other seed must not speak for it
    assert compare(grid, tune=LR, tune_by="val_loss").table[LR][0] == "0.1"
    with pytest.raises(CifarLabError, match=r"data\.val_size=5000"):
        compare(grid.assign(val_accuracy=float("nan")), tune=LR)


def test_an_arm_whose_split_follows_the_seed_is_whole_whichever_seed_came_first(
    copy, original, tmp_path
):
    for name, lr, seeds in (
        ("adam", 1, "12"),
        ("adam", 2, "21"),
        ("sgd", 1, "12"),
        ("sgd", 2, "12"),
    ):
        for seed in map(int, seeds):
            data = original.summary["data"] | {"selection": "-ab"[seed]}
            settings = {"optimizer.name": name, LR: lr, "seed": seed, "data.split_seed": seed}
            copy(settings, data=data, val_accuracy=lr / 10)
    table = compare(load_runs(tmp_path), tune=LR).table
    assert (list(table[LR]), list(table["tried"])) == (["2", "2"], [2, 2])


def test_a_curve_is_tuned_at_each_of_its_points(copy, tmp_path):
    for width, best in ((16, 0), (32, 0.1), (48, 0.1)):
        for decay in (0, 0.1):
            scores = {"val_accuracy": float(decay == best), "test_accuracy": width / 100 + decay}
            copy({"model.width": width, DECAY: decay}, **scores)
    comparison = compare(load_runs(tmp_path), x="model.width", tune=DECAY)
    assert list(comparison.table["at_edge"]) == ["", DECAY, DECAY]
    (axes,) = plots.metric_over(comparison, "model.width").axes
    (line,) = axes.lines
    assert (list(line.get_xdata()), axes.get_xscale()) == ([16, 32, 48], "linear")
    assert list(line.get_ydata()) == pytest.approx([16, 42, 58])


def test_each_arm_is_a_curve_in_the_band_of_its_intervals(grid):
    comparison = compare(grid, x=LR)
    (axes,) = plots.metric_over(comparison, LR).axes
    assert axes.get_xscale() == "log"
    for line, by_rate in zip(axes.lines, GRID.values(), strict=True):
        assert list(line.get_xdata()) == list(by_rate)
        assert list(line.get_ydata()) == pytest.approx([100 * t + 0.5 for _, t in by_rate.values()])
    corners = axes.collections[0].get_paths()[0].vertices
    band = sorted({y / 100 for x, y in corners if x == 0.01})
    assert band == pytest.approx(list(comparison.table.loc[1, ["low", "high"]]))
    assert re.search(r"\nsgd +- +- +90.50 +- +80.50 +70.50\n", as_text(comparison))


def test_a_curve_keeps_zero_what_follows_it_and_a_group_without_a_number(copy, tmp_path):
    for clip in (0, 0.01, 0.1, 1):
        copy({"loss": {"_target_": "a.b", "size": clip, "twice": 2 * clip}}, test_accuracy=clip)
    copy(test_accuracy=0.25)
    (axes,) = plots.metric_over(compare(load_runs(tmp_path)), "loss.size").axes
    level, curve = axes.lines
    assert (set(level.get_ydata()), list(curve.get_ydata())) == ({25}, [0, 1, 10, 100])
    assert (axes.get_xscale(), list(axes.get_xticks())) == ("symlog", [0, 0.01, 0.1, 1])


def test_what_cannot_be_drawn_or_tuned_is_refused(grid, tmp_path, capsys):
    for design, message in (
        ({"x": "optimizer.rl"}, r"Did you mean optimizer\.lr"),
        ({"x": ""}, "do not differ in ''"),
        ({"x": "optimizer"}, "needs numbers"),
        ({"x": LR, "tune": LR}, "tuned away"),
        ({"tune": "seed"}, "Seeds are repeats"),
        ({"tune": "optimizer.name=adam"}, "They differ in"),
    ):
        with pytest.raises(CifarLabError, match=message):
            compare(grid, **design)
    with pytest.raises(CifarLabError, match=r"They also differ in: optimizer\.name"):
        compare(grid[grid[LR].isin([0.1, 0.3])], tune=LR)
    for key in ("data.val_size", "data.labels"):
        with pytest.raises(CifarLabError, match="changes the validation set"):
            compare(grid.assign(**{key: grid[LR]}), tune=key)
    for flags in (["--list", "--x", LR], ["--tune-by", "val_loss"]):
        with pytest.raises(SystemExit, match="1"):
            in_process("cifar_lab.report", tmp_path, *flags)
        assert capsys.readouterr().err.startswith(f"Error: {flags[0]} ")


def test_a_stored_evaluation_compares_like_any_figure(copy, tmp_path):
    name = "data.pgd"  # which looks like a setting
    scores = {0.1: [0.30, 0.35, 0.41], 0.2: [0.42, 0.44, 0.52]}
    for lr, by_seed in scores.items():
        for seed, score in enumerate(by_seed):
            store(copy({LR: lr, "seed": seed}), name, score, note="<b>_")
    lacking, stale = copy({LR: 0.1, "seed": 3}), copy({LR: 0.05})
    store(stale, name, 1.0, note="<b>_")
    update_summary(stale, steps=20)
    runs, metric = load_runs(tmp_path), f"{name}/accuracy"
    assert list(compare(runs).table["n"]) == [1, 4, 3]
    comparison = compare(runs, metric, baseline=f"{LR}=0.1")
    table = comparison.table
    assert (list(table["n"]), list(table["lacking"])) == ([0, 3, 3], [1, 1, 0])
    assert list(table["verdict"]) == ["cannot tell", "baseline", "higher"]
    interval = stats.ttest_rel(scores[0.2], scores[0.1]).confidence_interval()
    assert tuple(table.loc[2, ["difference_low", "difference_high"]]) == pytest.approx(interval)
    assert f"evaluate --as {name} for: {stale}, {lacking}" in comparison.notes[0]
    assert "46.00 $\\pm$ 5.29" in as_latex(comparison)
    assert r"pgd note=\<b\>\_" in as_markdown(comparison)
    with pytest.raises(CifarLabError, match="of earlier weights"):
        compare(load_runs(stale), metric)
    with pytest.raises(CifarLabError, match=f"Did you mean {metric}"):
        compare(runs, f"{name}/acuracy")

    page, sheet = tmp_path / "page.html", tmp_path / "table.csv"
    flags = ("--metric", metric, "--x", LR, "--html", page, "--csv", sheet)
    in_process("cifar_lab.report", tmp_path, *flags)
    for words in ("<td>46.00</td>", "note=&lt;b&gt;_", 'alt="metric over"', str(lacking)):
        assert words in page.read_text()
    *_, last = csv.DictReader(sheet.read_text("utf-8-sig").splitlines())
    assert float(last["mean"]) == pytest.approx(0.46)


def test_evaluations_of_one_name_that_differ_are_never_pooled(copy, tmp_path):
    for lr in (0.1, 0.2):
        for seed in range(3):
            is_other = (lr, seed) == (0.1, 0)
            store(copy({LR: lr, "seed": seed}), "pgd", 0.9 if is_other else 0, steps=1 + is_other)
    comparison = compare(load_runs(tmp_path), "pgd/accuracy")
    assert comparison.table[["evaluation", "n", "mean", "verdict"]].to_numpy().tolist() == [
        ["v1", 2, 0, "baseline"],
        ["v2", 1, 0.9, "other data"],
        ["v1", 3, 0, "within noise"],
    ]
    assert "v2 is pgd steps=2" in comparison.notes[0]
    alone = compare(load_runs(tmp_path).query("seed == 0"), "pgd/accuracy").table
    assert (list(alone["evaluation"]), alone["verdict"][1]) == (["v1", "v2"], "other data")
    assert ["steps=2" in text for text in alone["scored_by"]] == [True, False]


def test_headings_and_the_latex_table_say_that_a_sweep_was_sequential(copy, tmp_path):
    paths = [copy({"seed": seed}, test_accuracy=seed / 10) for seed in range(3)]
    assert "seed=auto" not in as_latex(compare(load_runs(tmp_path)))
    limits = {"max_seeds": 6, "first_max_seeds": 6, "comparisons": 1, "negligible": 0}
    for path in paths:
        Rule(metric="test_accuracy", baseline=[], began=datetime.now(UTC), **limits).write(path)
    comparison = compare(load_runs(tmp_path))
    assert "Student's t, widened for seed=auto's stopping." in as_markdown(comparison)
    assert r"\footnotesize Intervals are widened for seed=auto's" in as_latex(comparison)


def rows_of(text):
    return [re.split(" {2,}", line) for line in text.partition("\n\n")[0].splitlines()[1:]]


def test_the_list_has_every_run_with_its_state(copy, tmp_path):
    with pytest.raises(CifarLabError, match="no run below"):
        list_runs(tmp_path)
    earlier = (datetime.now(UTC) - timedelta(hours=5, minutes=10)).isoformat()
    (copy(started=earlier) / "large").write_bytes(bytes(2_000_000))
    alive, _killed = copy(status="running", steps=5), copy(status="running", steps=5)
    failure = {"format_version": 3, "status": "failed", "steps": 0, "error": "it \x1bbroke"}
    (copy() / "summary.json").write_text(json.dumps(failure))
    (copy() / "summary.json").write_text("{")
    ((starting := copy()) / "summary.json").unlink()
    shutil.copytree(ROOT / "tests" / "fixtures" / "run_v1", tmp_path / "runs" / "old")
    with locked(alive), locked(starting):
        before = snapshot(tmp_path)
        text = list_runs(tmp_path / "runs")
        assert snapshot(tmp_path) == before
    first, *rows, old = rows_of(text)
    assert first == ["finished", "10/10", "5 h", "-", "2.0 MB", "00"]
    assert (old[0], old[-1]) == ("interrupted", "old")
    assert [row[:2] for row in rows] == [
        ["running", "10/10"], ["interrupted", "5/10"], ["failed", "-"], ["damaged", "-"],
        ["starting", "-"],
    ]  # fmt: skip
    assert "\n03: it \\x1bbroke\n" in text


def test_the_list_says_whose_code_has_changed_and_runs_none(project):
    run = train(project / "run", *MLP, LOSS, "trainer.max_steps=1").path
    edit("idea.py", "import functional", "import functional  # a comment")
    assert rows_of(list_runs(run))[0][3] == "same"
    edit("tools/numbers.py", "1.0", "open('ran', 'w')")
    assert rows_of(list_runs(run))[0][3] == "changed: tools/numbers.py"
    assert not (project / "ran").exists()
    edit("tools/numbers.py", "open('ran', 'w')", "1.0")
    (project / "idea.py").unlink()
    assert rows_of(list_runs(run))[0][3].startswith("not here: idea.py")
