"""Groups as a stored evaluation sees them: one name may stand for several, or be missing."""

from collections import Counter
from dataclasses import replace

from cifar_lab.runs.analysis.groups import Group
from cifar_lab.runs.run import Run
from cifar_lab.text import plural


def by_evaluation(groups: list[Group], metric: str) -> tuple[list[Group], list[str]]:
    """For a metric NAME/KEY, groups whose runs were all scored alike, and notes on them."""
    name, slash, _ = metric.partition("/")
    stored = [own[name] for group in groups for own in group.rows["evaluations"] if name in own]
    if not (slash and stored):
        return groups, []
    kinds = {one.identity: one for one in stored}
    commonest_first = [
        identity for identity, _ in Counter(s.identity for s in stored).most_common()
    ]
    versions = {identity: f"v{place}" for place, identity in enumerate(commonest_first, 1)}

    split, lacking = [], []
    for group in groups:
        has = group.rows[metric].notna()
        lacking += list(group.rows["path"][~has])
        scored = group.rows[has]
        parts = dict(iter(scored.groupby(scored["evaluations"].map(lambda e: e[name].identity))))
        # A group that has none stays in the table, so that the baseline is the same as ever.
        for identity in [one for one in versions if one in parts] or commonest_first[:1]:
            shown = {"evaluation": versions[identity] if parts else "-"} if len(kinds) > 1 else {}
            facts = {"scored_by": kinds[identity].description if parts else ""}
            split.append(
                replace(
                    group,
                    settings=group.settings | shown,
                    differing=group.differing | shown,
                    rows=parts.get(identity, group.rows),
                    evaluation=kinds[identity],
                    facts=group.facts | facts | {"lacking": int((~has).sum())},
                )
            )
    notes = []
    if len(kinds) > 1:
        listed = "; ".join(f"{v} is {kinds[one].description}" for one, v in versions.items())
        notes.append(
            f"The name {name} stands for {len(kinds)} evaluations, which differ in the scorer, its "
            f"code, its arguments or the images. They are kept apart: {listed}."
        )
    if lacking:
        notes.append(
            f"Left out {plural(len(lacking), 'run')} with no {metric} of the present weights. "
            f"Repeat evaluate --as {name} for: {', '.join(map(str, lacking))}"
        )
    return split, notes


def on_stale(runs: list[Run], metric: str) -> str:
    """A sentence, with a leading space, if that is why no run has the metric; or nothing."""
    name = metric.partition("/")[0]
    if not any(name in run.stale_evaluations for run in runs):
        return ""
    return f" {name} is damaged, or is of earlier weights. Repeat evaluate --as {name}."
