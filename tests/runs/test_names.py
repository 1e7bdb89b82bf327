import json

import pytest
import yaml

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run, plots
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.reports.terminal import as_text
from tests.helpers import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "experiments_v1.json").read_text())
MANY = {"data.batch_size": 48, "optimizer.lr": 1, "model.width": 8, "trainer.max_epochs": 9}


def without(path, *keys):
    """Make a run look like one from before these settings existed."""
    config = yaml.safe_load((path / "config.yaml").read_text())
    for key in keys:
        section, _, leaf = key.rpartition(".")
        del (config[section] if section else config)[leaf]
    (path / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("part", ["module", "model", "optimizer", "loss"])
def test_the_built_in_part_is_the_baseline_whatever_ones_own_is_called(copy, tmp_path, part):
    named = {f"{part}.name": "Attack"} if part in ("model", "optimizer") else {}
    copy({f"{part}._target_": "attack.Attack"} | named, test_accuracy=0.75)
    copy(test_accuracy=0.5)
    comparison = compare(load_runs(tmp_path))
    assert comparison.baseline.estimate("test_accuracy").mean == 0.5
    assert comparison.table["difference"].iloc[1] == 0.25


def test_names_stand_for_many_settings_in_tables_legends_and_the_baseline(copy, tmp_path):
    copy({"name": "plain"})
    copy({"name": "my big one"} | MANY)
    runs = load_runs(tmp_path)
    comparison = compare(runs, baseline="name=my big one")
    assert (comparison.settings, list(comparison.table["name"])) == (
        ["name"],
        ["plain", "my big one"],
    )
    assert comparison.baseline is comparison.groups[1]
    (legend,) = plots.rates(comparison).legends
    assert [text.get_text() for text in legend.get_texts()] == ["plain", "my big one"]
    tables, notes = as_text(comparison).split("Note:", 1)
    assert "batch_size" not in tables
    assert "plain differs from my big one in 4 settings" in notes
    # Programs from before names chose and read by a setting.
    assert list(compare(runs, baseline="data.batch_size=48").table["data.batch_size"]) == [
        "24",
        "48",
    ]
    with pytest.raises(CifarLabError, match="Name one of:\n  name=plain"):
        compare(runs, baseline="name=plane")


@pytest.mark.parametrize(
    ("changes", "settings", "names"),
    [
        (MANY, ["name"], ["resmlp (1)", "resmlp (2)"]),
        (MANY | {"model.name": "wrn"}, ["name"], ["resmlp", "wrn"]),
        ({"model.name": "wrn", "model.width": 8}, ["model.name"], ["resmlp", "wrn"]),
        ({"optimizer.lr": 1, "init_from": "a"}, ["init_from", "optimizer.lr"], ["resmlp"] * 2),
    ],
)
def test_unnamed_groups_credit_no_single_setting_with_many(
    copy, tmp_path, changes, settings, names
):
    copy()
    copy(changes)
    comparison = compare(load_runs(tmp_path))
    assert (comparison.settings, list(comparison.table["name"])) == (settings, names)
    for group in comparison.groups:
        assert compare(load_runs(tmp_path), baseline=group.label).baseline.label == group.label


def test_a_sweep_within_each_name_keeps_its_column(copy, tmp_path):
    for name, changes in (("a", {}), ("b", MANY)):
        for decay in (0.1, 0.2):
            copy({"name": name, "optimizer.weight_decay": decay} | changes)
    runs = load_runs(tmp_path)
    comparison = compare(runs, baseline="name=b optimizer.weight_decay=0.2")
    assert comparison.settings == ["name", "optimizer.weight_decay"]
    assert comparison.baseline is comparison.groups[3]
    of_one = compare(runs[runs["name"] == "b"])
    assert of_one.settings == ["optimizer.weight_decay"]
    assert as_text(of_one).startswith("test_accuracy in % of b on")


def test_an_old_run_joins_its_recipe_but_two_given_names_stay_apart(copy, tmp_path):
    without(copy({"seed": 1}), "name", "model.norm_batch", "data.hard_examples", "module")
    copy({"name": "mine"})
    assert compare(load_runs(tmp_path)).table[["name", "n"]].values.tolist() == [["mine", 2]]
    copy({"name": "edited"})
    assert sorted(compare(load_runs(tmp_path)).table["name"]) == ["edited", "mine"]


@pytest.mark.parametrize(
    ("choice", "changes", "name"),
    [
        ("+experiment=fast90", {}, "fast90"),
        ("+experiment=fast94", {}, "fast94"),
        ("+experiment=fast90", {"lr": 0.5}, "fast90"),
        (
            "+experiment=fast90",
            {"lr": 0.5, "eps": 0.1, "momentum": 0.1, "scale_lr": True},
            "speednet",
        ),
    ],
)
def test_a_released_run_is_named_after_its_experiment(copy, choice, changes, name):
    config, path = RELEASED[choice]["config"], copy()
    changed = config | {"seed": 7, "optimizer": config["optimizer"] | changes}
    (path / "config.yaml").write_text(yaml.safe_dump(changed))
    assert load_run(path).name == name
    assert compare(load_runs(path), baseline=f"name={name}").baseline.name == name
