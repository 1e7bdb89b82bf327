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
HEADLINE = ("sprint90", "sprint94", "sprint95", "sprint95_8", "sprint75_cifar100", "default")
PEER_ACCURACY = 94.01  # airbench94_muon's, as its author publishes it
_REGION = re.compile(r"(<!-- (results|output): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADING = re.compile(r"^# Measured:.*\n(?:#.*\n)*", re.MULTILINE)


def runs_of(results: Results) -> pd.DataFrame:
    """The rows of every entry that benchmarks.recipe wrote, with the times of the ladder's CPU."""
    runs = pd.DataFrame(
        {"entry": entry, "machine": result["machine"], **row}
        for entry, result in results.items()
        if _is_recipe(result)
        for row in _rows(result)
    )
    numbers = runs.columns.difference(["entry", "machine", "Recipe"])
    runs[numbers] = runs[numbers].apply(pd.to_numeric)
    elsewhere = runs["machine"] != results["ladder"]["machine"]
    whole = runs[~elsewhere].groupby("Recipe")["Seconds"].mean().to_dict()
    runs["scaled"] = ~runs["Recipe"].isin(whole)
    times = runs["Recipe"].map(_ladder(results) | whole)
    runs["Seconds"] = runs["Seconds"].mask(elsewhere, times)
    return runs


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
    rows = [
        (
            *(_title(name), len(own), _accuracy(own["One view"]), _accuracy(own["With TTA"])),
            *(
                _time(own),
                f"{own['Peak GB'].max():.1f} GB",
                ", ".join(map(letters(results).__getitem__, own["machine"].unique())),
            ),
        )
        for name, own in current(runs_of(results)).items()
    ]
    peer = ("The peer", "", "", f"{PEER_ACCURACY}%, published", f"{_peer(results):,.0f} s, scaled")
    header = ("Recipe", "Seeds", "One view", "With TTA", "Time", "Peak memory", "Run on")
    machine = letters(results)[results["ladder"]["machine"]]
    table = _table(header, [*rows, (*peer, "", "")])
    return f"```sh\n{commands}```\n\n{table}\nAll times are those of machine {machine}.\n"


def headline_table(results: Results) -> str:
    groups = current(runs_of(results))
    return _table(
        ("Recipe", "Test accuracy", "Seeds", f"Time on {results['ladder']['machine']}"),
        (
            (_title(name), _in_words(own), len(own), _mean_time(own))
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
            f"{_mean_time(own)} on {results['ladder']['machine']}."
        )
        return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") + "\n"

    pattern, fill = (_HEADING, heading) if path.suffix == ".yaml" else (_REGION, region)
    return pattern.sub(fill, path.read_text())


def files() -> list[Path]:
    patterns = ("README.md", "docs/*.md", "conf/experiment/*.yaml")
    return [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def speed_plot(results: Results) -> Figure:
    """Each fast recipe's best score against its time, and the peer's."""
    points = {
        name: (own["Seconds"].mean(), own["With TTA"].mean(), own["scaled"].any())
        for name, own in current(runs_of(results)).items()
        if own["With TTA"].notna().all()  # the others are far below, or not of CIFAR-10
    }
    points["airbench's network\nin plain PyTorch"] = (_peer(results), PEER_ACCURACY, True)
    figure = Figure(figsize=(8, 4), layout="constrained")
    figure.suptitle("What accuracy do I get on CIFAR-10, and how long do I wait?", weight="bold")
    axes = figure.subplots()
    ladder = [point[:2] for name, point in points.items() if name in HEADLINE]
    axes.plot(*zip(*ladder, strict=True), color="C0", alpha=0.4)
    for name, (seconds, accuracy, is_scaled) in points.items():
        colour, above = ("C0", True) if name in HEADLINE else ("grey", False)
        axes.plot(seconds, accuracy, "o", color=colour, mfc="white" if is_scaled else colour)
        below = "left" if name.startswith("fast") else "center"  # fast94 is close to gpu94
        place = {"ha": "right", "va": "bottom"} if above else {"ha": below, "va": "top"}
        offset = (-3, 5) if above else (0, -7)
        axes.annotate(name, (seconds, accuracy), offset, textcoords="offset points", **place)
    axes.set(xscale="log", ylabel="test accuracy (%), with test-time augmentation")
    axes.set_xlabel(f"minutes on {results['ladder']['machine']}; hollow times are scaled")
    minutes = (0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xticks([60 * m for m in minutes], map(str, minutes))
    axes.margins(0.15)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _rows(result: dict[str, str]) -> list[dict[str, str]]:
    header, _, *lines = (line.split("|")[1:-1] for line in result["output"].splitlines())
    return [dict(zip(*(map(str.strip, r) for r in (header, line)), strict=True)) for line in lines]


def _ladder(results: Results) -> dict[str, float]:
    return {row["Recipe"]: float(row["Seconds"]) for row in _rows(results["ladder"])}


def _peer(results: Results) -> float:
    return next(time for name, time in _ladder(results).items() if name.startswith("The peer"))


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
    # Scores that are equal by chance would claim an interval of no width.
    interval = f" ({found.low:.2f} to {found.high:.2f})" if found.deviation > 0 else ""
    return f"{found.mean:.2f}%{interval}" if found.n else ""


def _in_words(runs: pd.DataFrame) -> str:
    plain, augmented = runs[["One view", "With TTA"]].mean()
    if pd.isna(augmented):
        return f"{plain:.2f}%"
    return f"{augmented:.2f}% with test-time augmentation and {plain:.2f}% without"


def _mean_time(runs: pd.DataFrame) -> str:
    return f"{runs['Seconds'].mean(skipna=False):,.0f} s" + ", scaled" * bool(runs["scaled"].any())


def _time(runs: pd.DataFrame) -> str:
    low, high = runs["Seconds"].agg(["min", "max"])
    return _mean_time(runs) + f" ({low:,.0f} to {high:,.0f})" * bool(low < high)


def main() -> None:
    results = read()
    for path in files():
        path.write_text(filled(path, results))
    speed_plot(results).savefig(ROOT / "docs" / "pictures" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
