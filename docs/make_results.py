"""Carry benchmarks/results.yaml into the pages, the experiments' headings and the speed plot.

A page asks for an entry, or for one of VIEWS, between `<!-- results: NAME -->` and `<!-- end -->`.
An experiment asks for its own figures with a comment line that starts with `# Measured:`.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.results import Results, read
from cifar_lab.runs.analysis.statistics import estimate
from cifar_lab.text import plural

ROOT = Path(__file__).resolve().parents[1]
HEADLINE = ("sprint90", "sprint94", "default")
_REGION = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADING = re.compile(r"^# Measured:.*\n(?:#.*\n)*", re.MULTILINE)


def runs_of(results: Results) -> pd.DataFrame:
    """The rows of every entry that benchmarks.recipe wrote."""
    rows = []
    for entry, result in results.items():
        if result["command"].startswith("python -m benchmarks.recipe"):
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


def recipes_table(runs: pd.DataFrame) -> str:
    return _table(
        ("Recipe", "Seeds", "One view", "With TTA", "Time", "Peak memory", "Timed on"),
        (
            (
                *(_title(name), len(own), _accuracy(own["One view"]), _accuracy(own["With TTA"])),
                *(_time(own["Seconds"]), f"{own['Peak GB'].max():.1f} GB", _timed_on(own)),
            )
            for name, own in current(runs).items()
        ),
    )


def headline_table(runs: pd.DataFrame) -> str:
    groups = current(runs)
    return _table(
        ("Recipe", "Accuracy", "Seeds", "Time", "On"),
        (
            (_title(name), _in_words(own), len(own), _mean_time(own), _timed_on(own))
            for name, own in ((name, groups[name]) for name in HEADLINE)
        ),
    )


VIEWS: dict[str, Callable[[pd.DataFrame], str]] = {
    "recipes": recipes_table,
    "headline": headline_table,
}


def filled(path: Path, results: Results) -> str:
    """The file as it should be."""
    runs = runs_of(results)

    def region(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return start + (VIEWS[name](runs) if name in VIEWS else _entry(results[name])) + end

    def heading(_: re.Match[str]) -> str:
        own = current(runs)[path.stem]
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
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    before = 0.0
    for name, own in current(runs).items():
        seconds, plain, augmented = own[["Seconds", "One view", "With TTA"]].mean()
        several = axes.scatter(seconds, augmented, color="C1", marker="^")
        one = axes.scatter(seconds, plain, color="C0")
        # A label goes below its point, or beside it where a neighbour in time is in the way.
        offset, align = ((7, -3), "left") if seconds < 1.1 * before else ((0, -14), "center")
        axes.annotate(name, (seconds, plain), offset, textcoords="offset points", ha=align)
        before = seconds
    axes.set(
        xscale="log",
        xlabel="seconds on two cores of the CPU that the table names",
        ylabel="test accuracy (%)",
    )
    axes.set_xticks([60, 120, 240, 480, 960], minor=False)
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(x=0.08, y=0.15)
    axes.grid(alpha=0.3)
    axes.legend([several, one], ["with test-time augmentation", "one view"], loc="lower right")
    return figure


def _entry(result: dict[str, str]) -> str:
    command, output = result["command"].strip(), result["output"]
    shown = "" if "\n" in command else f"```sh\n{command}\n```\n\n"
    where = [f"This was measured on {result['machine']}."] if "machine" in result else []
    where += [] if shown else ["Its command is in `benchmarks/results.yaml`."]
    note = f"\n{textwrap.fill(' '.join([*where, result.get('note', '')]), 100)}\n"
    return shown + (output if "|---|" in output else f"```text\n{output}```\n") + note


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
