"""Carry benchmarks/results.yaml into the pages, the experiments' headings and the README's picture.

A page asks for an entry with its command, or for one of VIEWS, between `<!-- results: NAME -->` and
`<!-- end -->`. With `<!-- output: NAME -->` it gets the output alone, as an example. An experiment
asks for its own figures with a comment line that starts with `# Measured:`.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from string import ascii_uppercase

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.results import Results, read
from cifar_lab.runs.analysis.statistics import estimate
from cifar_lab.text import plural

ROOT = Path(__file__).resolve().parents[1]
HEADLINE = ("sprint90", "sprint94", "default")
PICTURED = ("default", "fast90", "sprint90", "fast94", "sprint94")
_REGION = re.compile(r"(<!-- (results|output): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADING = re.compile(r"^# Measured:.*\n(?:#.*\n)*", re.MULTILINE)


def runs_of(results: Results) -> pd.DataFrame:
    """The rows of every entry that benchmarks.recipe wrote."""
    rows = []
    for entry, result in results.items():
        if _is_recipe(result):
            header, _, *lines = (line.split("|")[1:-1] for line in result["output"].splitlines())
            for name, *cells in lines:
                numbers = [float(cell.strip() or "nan") for cell in cells]
                row = zip(map(str.strip, header), [name.strip(), *numbers], strict=True)
                rows.append({"entry": entry, "machine": result["machine"], **dict(row)})
    return pd.DataFrame(rows)


def current(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By recipe, quickest first, without the runs of earlier commits."""
    groups = [(str(name), own) for name, own in runs.groupby("Recipe") if "@" not in str(name)]
    return dict(sorted(groups, key=lambda group: group[1]["Seconds"].mean()))


def letters(results: Results) -> dict[str, str]:
    """A letter for each machine, so that the page of measurements spells it out once."""
    machines = dict.fromkeys(entry["machine"] for entry in results.values() if "machine" in entry)
    return dict(zip(machines, ascii_uppercase, strict=False))


def machines_table(results: Results) -> str:
    return _table(("Machine", "Processor"), (row[::-1] for row in letters(results).items()))


def recipes_table(results: Results) -> str:
    commands = "".join(f"{entry['command']}\n" for entry in results.values() if _is_recipe(entry))
    return f"```sh\n{commands}```\n\n" + _table(
        ("Recipe", "Seeds", "One view", "With TTA", "Time", "Peak memory", "Machine"),
        (
            (
                *(_title(name), len(own), _accuracy(own["One view"]), _accuracy(own["With TTA"])),
                *(_time(own["Seconds"]), f"{own['Peak GB'].max():.1f} GB"),
                _timed_on(own.replace({"machine": letters(results)})),
            )
            for name, own in current(runs_of(results)).items()
        ),
    )


def headline_table(results: Results) -> str:
    groups = current(runs_of(results))
    return _table(
        ("Recipe", "Accuracy", "Seeds", "Time", "On"),
        (
            (_title(name), _in_words(own), len(own), _mean_time(own), _timed_on(own))
            for name, own in ((name, groups[name]) for name in HEADLINE)
        ),
    )


VIEWS: dict[str, Callable[[Results], str]] = {
    "machines": machines_table,
    "recipes": recipes_table,
    "headline": headline_table,
}


def filled(path: Path, results: Results) -> str:
    """The file as it should be."""

    def region(match: re.Match[str]) -> str:
        start, kind, name, end = match.groups()
        if kind == "output":
            return start + _output(results[name]) + end
        return start + (VIEWS[name](results) if name in VIEWS else _entry(name, results)) + end

    def heading(_: re.Match[str]) -> str:
        own = current(runs_of(results))[path.stem]
        text = (
            f"Measured: {_in_words(own)} ({plural(len(own), 'seed')}), in "
            f"{_mean_time(own)} on {_timed_on(own)}."
        )
        return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") + "\n"

    pattern, fill = (_HEADING, heading) if path.suffix == ".yaml" else (_REGION, region)
    return pattern.sub(fill, path.read_text())


def files() -> list[Path]:
    patterns = ("README.md", "docs/*.md", "conf/experiment/*.yaml")
    return [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def speed_plot(runs: pd.DataFrame) -> Figure:
    """Each recipe's best score and its time, as bars side by side."""
    groups = {name: current(runs)[name] for name in PICTURED}
    scores = [own["With TTA"].fillna(own["One view"]).mean() for own in groups.values()]
    minutes = [own["Seconds"].mean() / 60 for own in groups.values()]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    figure.suptitle("What accuracy do I get on CIFAR-10, and how long do I wait?", weight="bold")
    left, right = figure.subplots(1, 2, sharey=True)
    left.bar_label(left.barh(list(groups), scores), fmt="%.1f%%", padding=-42, color="white")
    right.bar_label(right.barh(list(groups), minutes, color="C1"), fmt="%.1f min", padding=4)
    left.set(xlim=(0, 100), xlabel="test accuracy (%), with any test-time augmentation")
    right.set(xlim=(0, 1.25 * max(minutes)), xlabel="minutes on two CPU cores")
    left.invert_yaxis()
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    return figure


def _is_recipe(result: dict[str, str]) -> bool:
    return result["command"].startswith("python -m benchmarks.recipe")


def _entry(name: str, results: Results) -> str:
    result = results[name]
    machine = f", on machine {letters(results)[result['machine']]}" if "machine" in result else ""
    command = f"```sh\n# {name}{machine}\n{result['command'].strip()}\n```\n\n"
    note = f"\n{textwrap.fill(result['note'], 100)}\n" if "note" in result else ""
    return command + _output(result) + note


def _output(result: dict[str, str]) -> str:
    output = result["output"]
    return output if "|---|" in output else f"```text\n{output}```\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _title(name: str) -> str:
    return "The default, a small CNN" if name == "default" else f"`{name}`"


def _accuracy(values: pd.Series) -> str:
    found = estimate(values.dropna().tolist())
    interval = f" ({found.low:.2f} to {found.high:.2f})" if found.n > 1 else ""
    return f"{found.mean:.2f}%{interval}" if found.n else ""


def _in_words(runs: pd.DataFrame) -> str:
    plain, augmented = runs[["One view", "With TTA"]].mean()
    if pd.isna(augmented):
        return f"{plain:.2f}%"
    return f"{augmented:.2f}% with test-time augmentation and {plain:.2f}% without"


def _timed_on(runs: pd.DataFrame) -> str:
    return " and ".join(runs["machine"].unique())


def _mean_time(runs: pd.DataFrame) -> str:
    return f"{runs['Seconds'].mean():,.0f} s"


def _time(seconds: pd.Series) -> str:
    spread = f" ({seconds.min():,.0f} to {seconds.max():,.0f})" if seconds.count() > 1 else ""
    return f"{seconds.mean():,.0f} s{spread}"


def main() -> None:
    results = read()
    for path in files():
        path.write_text(filled(path, results))
    speed_plot(runs_of(results)).savefig(ROOT / "docs" / "pictures" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
