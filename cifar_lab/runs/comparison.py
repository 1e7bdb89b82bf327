"""Is B better than A, or is that noise, and what does it cost?"""

import math
from dataclasses import dataclass
from typing import Any

import pandas

from cifar_lab.config.settings import is_under, spell
from cifar_lab.console import plural
from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.runs.run import Run
from cifar_lab.runs.statistics import Estimate, difference, estimate
from cifar_lab.runs.summary import COSTS, FIGURES, is_figure
from cifar_lab.runs.table import setting_columns

# These change neither the result nor, to speak of, its cost.
_IMMATERIAL = (
    "seed", "data.root", "data.download", "logger", "trainer.enable_progress_bar",
    "trainer.launcher", "trainer.ddp.log_rank_losses", "trainer.ddp.timeout_seconds",
)  # fmt: skip


@dataclass(frozen=True)
class Group:
    """Finished runs that differ in their seed alone."""

    label: str
    settings: dict[str, Any]
    rows: pandas.DataFrame

    @property
    def runs(self) -> list[Run]:
        return [Run(path) for path in self.rows["path"]]

    @property
    def scored_on(self) -> tuple[Any, ...]:
        return tuple(self.rows[["fingerprint", "test_images"]].fillna(0).iloc[0])

    def by_seed(self, figure: str) -> dict[int, float]:
        return self.rows.set_index("seed")[figure].dropna().to_dict()

    def estimate(self, figure: str) -> Estimate:
        return estimate(list(self.by_seed(figure).values()))


@dataclass(frozen=True)
class Comparison:
    metric: str
    groups: list[Group]
    baseline: Group
    notes: list[str]

    @property
    def settings(self) -> list[str]:
        """The settings that tell the groups apart."""
        return list(self.baseline.settings)

    @property
    def table(self) -> pandas.DataFrame:
        return pandas.DataFrame([self._row(group) for group in self.groups])

    def _row(self, group: Group) -> dict[str, Any]:
        own, gap = group.estimate(self.metric), Estimate(0, math.nan)
        if group is self.baseline:
            verdict = "baseline"
        elif group.scored_on != self.baseline.scored_on:
            verdict = "other data"
        else:
            gap = difference(group.by_seed(self.metric), self.baseline.by_seed(self.metric))
            verdict = _verdict(gap)
        speeds = [g.estimate("images_per_second").mean for g in (group, self.baseline)]
        return (
            group.settings
            | {"n": own.n, "mean": own.mean, "deviation": own.deviation}
            | {"low": own.low, "high": own.high, "difference": gap.mean}
            | {"difference_low": gap.low, "difference_high": gap.high}
            | {"pairs": gap.n if gap.paired else 0, "verdict": verdict}
            | {figure: group.estimate(figure).mean for figure in ("test_accuracy_tta", *COSTS)}
            | {"speed_up": speeds[0] / speeds[1], "precision": group.rows["precision"].iloc[0]}
        )


def compare(
    runs: pandas.DataFrame, metric: str = "test_accuracy", baseline: str | None = None
) -> Comparison:
    """Group a table from `load_runs` over seeds.

    `metric` is a figure of the summary, or a column of metrics.csv, whose last value counts.
    `baseline` is such as "optimizer.lr=0.1 model.name=wrn"; by default it is the first group.
    """
    finished = runs[runs["status"] == "finished"].sort_values("started", kind="stable")
    left_out = runs[runs["status"] != "finished"]
    notes = [
        f"Left out, being {row.status}: {row.path}"
        + (f" ({row.error.splitlines()[0]})" if isinstance(row.error, str) and row.error else "")
        for row in left_out.itertuples()
    ]
    if finished.empty:
        raise CifarLabError("\n".join(["There is no finished run to compare.", *notes]))

    finished = _with_metric(finished, metric)
    values = _spelled_settings(finished)
    keys, tagging_along = _telling_keys(values)
    if tagging_along:
        notes.append(
            f"These differ too, along with the settings shown: {', '.join(tagging_along)}."
        )
    groups = []
    labels = values[keys].apply(tuple, axis=1) if keys else pandas.Series("", finished.index)
    for spelled, rows in sorted(finished.groupby(labels), key=lambda item: _order(item[0])):
        settings = dict(zip(keys, spelled, strict=True))
        label = " ".join(f"{key}={value}" for key, value in settings.items()) or "all runs"
        if repeats := int(rows.duplicated("seed").sum()):
            notes.append(
                f"{label}: left out {plural(repeats, 'run')} whose seed a later run repeats, "
                "as a repeat is no new evidence."
            )
        groups.append(Group(label, settings, rows.drop_duplicates("seed", keep="last")))
    return Comparison(metric, groups, _baseline(groups, baseline), notes + _cautions(groups))


def _with_metric(runs: pandas.DataFrame, metric: str) -> pandas.DataFrame:
    """The table holds the summaries' figures. Anything else is read from each run."""
    if metric in FIGURES and metric != "test_calibration_error":
        return runs
    opened = [Run(path) for path in runs["path"]]
    values = [run.figure(metric) for run in opened]
    if metric in setting_columns(runs) or (metric not in FIGURES and all(map(math.isnan, values))):
        columns = (c for run in opened for c in run.metrics.dropna(axis=1, how="all").columns[2:])
        known = list(dict.fromkeys([*filter(is_figure, runs.columns), *columns]))
        raise CifarLabError(
            f"There is no metric {metric}.{did_you_mean(metric, known)} "
            f"The choices are: {', '.join(known)}."
        )
    return runs.copy().assign(**{metric: values})  # the copy joins pandas' many blocks


def _spelled_settings(runs: pandas.DataFrame) -> pandas.DataFrame:
    """With what the runs really met, which the same settings do not make the same."""
    keys = [key for key in setting_columns(runs) if not is_under(key, *_IMMATERIAL)]
    keys.sort(key=lambda key: (not key.endswith(".name"), not key.endswith("._target_")))
    values = runs[[*keys, "precision", "test_images"]].map(_spell_cell)
    if "loss._target_" in values:  # the built-in loss has no target; it sorts first, as a baseline
        values["loss._target_"] = values["loss._target_"].replace("-", "(cross-entropy)")
    return values.assign(data=runs["data"] + " " + runs["fingerprint"])


def _spell_cell(value: Any) -> str:
    return "-" if isinstance(value, float) and math.isnan(value) else spell(value)


def _telling_keys(values: pandas.DataFrame) -> tuple[list[str], list[str]]:
    """The settings that each split the runs further, and the others that differ."""
    telling: list[str] = []
    tagging_along, groups = [], 1
    for key in values.columns[values.nunique() > 1]:
        if (split := len(values[[*telling, key]].drop_duplicates())) > groups:
            telling.append(key)
            groups = split
        elif "." in key and not _is_named(key, values) and len(set(values[key]) - {"-"}) > 1:
            tagging_along.append(key)
    return telling, tagging_along


def _is_named(key: str, values: pandas.DataFrame) -> bool:
    """Whether this is a `_target_` that a name beside it already stands for."""
    return key.endswith("._target_") and key.replace("._target_", ".name") in values


def _order(spelled: tuple[str, ...]) -> list[tuple[bool, float, str]]:
    numbers = [pandas.to_numeric(text, errors="coerce") for text in spelled]
    return [
        (True, 0.0, text) if math.isnan(number) else (False, number, text)
        for number, text in zip(numbers, spelled, strict=True)
    ]


def _baseline(groups: list[Group], wanted: str | None) -> Group:
    if wanted is None:
        return groups[0]
    terms = [term.partition("=") for term in wanted.split()]

    def matches(group: Group, key: str, _equals: str, value: str) -> bool:
        own = group.settings.get(key, group.settings.get(f"{key}.name", ""))
        return own == value or _order((own,))[0][:2] == _order((value,))[0][:2] != (True, 0.0)

    found = [group for group in groups if all(matches(group, *term) for term in terms)]
    if len(found) != 1:
        labels = "".join(f"\n  {group.label}" for group in found or groups)
        raise CifarLabError(
            f"The baseline {wanted} matches {plural(len(found), 'group')}. Name one of:{labels}"
        )
    return found[0]


def _verdict(gap: Estimate) -> str:
    if math.isnan(gap.margin):
        return "cannot tell"
    return "higher" if gap.low > 0 else "lower" if gap.high < 0 else "within noise"


def _cautions(groups: list[Group]) -> list[str]:
    runs = pandas.concat([group.rows for group in groups])
    cautions = {
        "With one seed, a difference cannot be told from noise. Add seed=0,1,2 to the sweep.": any(
            len(group.rows) == 1 for group in groups
        ),
        "These runs were not all scored on the same data; no difference is taken across data.": (
            len({group.scored_on for group in groups}) > 1
        ),
        "These runs are from different hardware, so their times do not compare.": (
            runs["hardware"].nunique() > 1
        ),
        "Some runs did not get the precision that they asked for; see the column `precision`.": any(
            str(asked) != "auto" and not used.startswith(str(asked))
            for asked, used in zip(runs["trainer.precision"], runs["precision"], strict=True)
        ),
        "trainer.precision=auto differed between these runs, so they are grouped apart.": (
            runs["precision"][runs["trainer.precision"] == "auto"].nunique() > 1
        ),
        "Each interval is 95% on its own: of many comparisons, one in twenty misleads.": (
            len(groups) > 3 and any(len(group.rows) > 1 for group in groups)
        ),
    }
    return [text for text, applies in cautions.items() if applies]
