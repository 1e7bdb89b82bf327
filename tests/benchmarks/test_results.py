"""The way from a measurement to the manual."""

import re
import subprocess
from collections import Counter

import pytest
import yaml
from scipy import stats

from benchmarks.results import read, record
from docs.make_results import files, filled, runs_of

HEADER = "| Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |\n|---|\n"
RUNS = {
    "new": {
        "command": "python -m benchmarks.recipe quick slow",
        "machine": "an abacus",
        "output": HEADER
        + "| quick | 0 | 88.00 | 90.00 | 40.0 | 5.0 | 1.20 |\n"
        + "| slow | 0 | 89.00 | | 100.0 | 5.0 | 1.50 |\n"
        + "| quick | 1 | 89.00 | 90.50 | 60.0 | 5.0 | 1.40 |\n",
    },
    "old": {
        "command": "python -m benchmarks.recipe far",
        "machine": "a slide rule",
        "output": HEADER + "| far | 0 | 91.00 | | 900.0 | 5.0 | 1.50 |\n",
    },
    "ladder": {
        "command": "python -m benchmarks.ladder",
        "machine": "an abacus",
        "output": "| Recipe | Seconds |\n|---|\n| slow | 90 |\n| far | 300 |\n| The peer | 700 |\n",
    },
}


@pytest.mark.parametrize("path", files(), ids=lambda path: path.name)
def test_published_figures_are_those_of_the_results_file(path):
    assert path.read_text() == filled(path, read()), "run `make docs`"


def test_every_entry_has_been_measured():
    assert [name for name, entry in read().items() if not entry["output"]] == []


def test_every_entry_stands_in_the_manual_once():
    manual = "".join(path.read_text() for path in files())
    shown = Counter(re.findall(r"<!-- (?:results|output): (\w+) -->", manual))
    tabled = set(runs_of(read())["entry"])
    assert [name for name in read() if name not in tabled and shown[name] != 1] == []


def test_an_entry_keeps_what_its_command_prints_unless_that_fails(tmp_path):
    file = tmp_path / "results.yaml"
    commands = {"good": "python -c 'print(6 * 7)'", "bad": "echo half; false"}
    file.write_text(yaml.dump({k: {"command": v, "output": "old"} for k, v in commands.items()}))
    record("good", file)
    with pytest.raises(subprocess.CalledProcessError):
        record("bad", file)
    assert {k: v["output"] for k, v in read(file).items()} == {"good": "42\n", "bad": "old"}
    assert [name for name, entry in read(file).items() if "machine" in entry] == ["good"]


def test_equal_scores_get_no_interval_and_every_machine_is_named(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- results: recipes -->\n<!-- end -->\n")
    again = RUNS["old"] | {"machine": "a pencil"}
    text = filled(page, RUNS | {"again": again})
    assert "| `far` | 2 | 91.00% |  | 300 s, scaled | 1.5 GB | B, C |" in text


def test_a_whole_runs_time_is_not_averaged_with_a_scaled_one(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- results: recipes -->\n<!-- end -->\n")
    here = RUNS["old"] | {"machine": "an abacus"}
    assert "| `far` | 2 | 91.00% |  | 900 s | 1.5 GB | B, A |" in filled(
        page, RUNS | {"here": here}
    )


def test_tables_and_headings_are_worked_out_from_the_runs(tmp_path):
    page, experiment = tmp_path / "page.md", tmp_path / "quick.yaml"
    views = ("machines", "recipes")
    page.write_text("".join(f"<!-- results: {view} -->\nold\n<!-- end -->\n" for view in views))
    text = filled(page, RUNS)
    low, high = stats.t.interval(0.95, 1, 90.25, stats.sem([90, 90.5]))
    assert f"| 90.25% ({low:.2f} to {high:.2f}) | 50 s (40 to 60) | 1.4 GB | A |" in text
    assert "| `slow` | 1 | 89.00% |  | 100 s | 1.5 GB | A |" in text
    assert "| `far` | 1 | 91.00% |  | 300 s, scaled | 1.5 GB | B |" in text
    assert "| 700 s, scaled |" in text
    assert "| A | an abacus |" in text
    assert "old" not in text
    experiment.write_text("# Quick.\n# Measured: long\n# ago.\nseed: 0\n")
    heading = filled(experiment, RUNS)
    assert heading.startswith("# Quick.\n# Measured: 90.25% with test-time augmentation and 88.50%")
    assert "ago" not in heading
    assert heading.endswith(".\nseed: 0\n")
