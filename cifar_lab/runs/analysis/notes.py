"""What a reader must know beside a comparison's numbers."""

import math
from collections.abc import Iterator

import pandas

from cifar_lab.runs.analysis.groups import ABSENT, CHOOSE_VALIDATION, Group, behind_names
from cifar_lab.runs.analysis.statistics import POWER, estimate
from cifar_lab.runs.metrics import is_share
from cifar_lab.text import plural

ON_SEEDS_NEEDED = (
    '"n needed" is about how many seeds in each group would settle a difference of that size, '
    f"with a chance of {POWER:.0%} if it is real. From few seeds it is a rough guess."
)
_MOST_LISTED = 12
_OF_VALIDATION = ("val_", "val/", "best_val_")


def left_out(unfinished: pandas.DataFrame) -> list[str]:
    return [
        f"Left out, being {status}: {path}"
        + (f" ({error.splitlines()[0]})" if isinstance(error, str) and error else "")
        for status, path, error in unfinished[["status", "path", "error"]].to_numpy()
    ]


def on_missing(groups: list[Group], metric: str) -> Iterator[str]:
    for group in groups:
        if not group.evaluation and (count := int(group.rows[metric].isna().sum())):
            yield (
                f"Left out {plural(count, 'run')} of {group.label}, with no {metric}. A run lacks "
                "a figure that its settings leave out, and all scores if it trains no classifier."
            )


def on_names(groups: list[Group], baseline: Group) -> Iterator[str]:
    """For each other name, the settings that it changes and the tables do not show."""
    settings = behind_names(groups)
    for name, own in settings.items():
        if changed := own[own != settings[baseline.name]].to_dict():
            listed = [f"no {key}" if v == ABSENT else f"{key}={v}" for key, v in changed.items()]
            if len(listed) > _MOST_LISTED:
                listed[_MOST_LISTED:] = ["and more, which --csv and --html list"]
            caution = ", so none of them can be called the cause" if len(changed) > 1 else ""
            yield (
                f"{name} differs from {baseline.name} in "
                f"{plural(len(changed), 'setting')}{caution}: {', '.join(listed)}."
            )


def on_trained_weights(groups: list[Group]) -> Iterator[str]:
    labels: dict[str, list[str]] = {}
    for group in groups:
        published, file = group.rows[["outside_data", "init_from"]].iloc[0]
        if isinstance(published, str):
            labels.setdefault(f"outside data, through {published}", []).append(group.label)
        elif isinstance(file, str):
            labels.setdefault(f"the trained weights in {file}", []).append(group.label)
    for source, own in labels.items():
        who = "Every run" if len(own) == len(groups) else " and ".join(own)
        yield f"{who} started from {source}, which the costs here do not count."


def on_folds(groups: list[Group], metric: str) -> Iterator[str]:
    """Folds share most of their training images, so their mean gets no interval."""
    scale, digits = (100, ".2f") if is_share(metric) else (1, ".4g")
    scores: dict[str, list[float]] = {}
    for group in groups if "data.fold" in groups[0].settings else ():
        others = (f"{key}={value}" for key, value in group.settings.items() if key != "data.fold")
        mean = group.estimate(metric).mean
        if not math.isnan(mean):
            scores.setdefault(" ".join(others) or group.name, []).append(scale * mean)
    for label, by_fold in scores.items():
        if (found := estimate(by_fold)).n > 1:
            yield (
                f"Over {found.n} folds, {label} has a mean of {found.mean:{digits}} and a "
                f"deviation of {found.deviation:{digits}}."
            )


def on_statistics(comparisons: int, table: pandas.DataFrame) -> Iterator[str]:
    if comparisons > 1:
        yield (
            f"The differences' intervals and verdicts are corrected for {comparisons} "
            "comparisons (Bonferroni): together they hold with a chance of 95%."
        )
    if table["seeds_needed"].notna().any():
        yield ON_SEEDS_NEEDED


def cautions(groups: list[Group], metric: str) -> list[str]:
    runs = pandas.concat([group.rows for group in groups])
    applying = {
        "With one seed, a difference cannot be told from noise. Add seed=0,1,2 to the sweep.": any(
            len(group.rows) == 1 for group in groups
        ),
        "These runs were not all scored on the same data; no difference is taken across data.": (
            len({group.scored_on for group in groups}) > 1
        ),
        "The values were chosen on validation, so these validation scores are optimistic.": (
            bool(groups[0].tuned) and metric.startswith(_OF_VALIDATION)
        ),
        "These runs were not all validated on the same set, which adds to the differences.": (
            metric.startswith(_OF_VALIDATION)
            and any(key in groups[0].differing for key in CHOOSE_VALIDATION)
        ),
        "Code or a file changed between these runs, and v1 is its oldest version. The folder code/ "
        "of each run has the code that it used.": any(
            "(newest)" in text for group in groups for text in group.differing.values()
        ),
        "A run that was changed on the way is grouped apart; see its history.": (
            "history" in groups[0].differing
        ),
        "The file of data.subset or data.labels changed between runs, so they are grouped apart.": (
            "selection" in groups[0].settings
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
    }
    return [text for text, applies in applying.items() if applies]
