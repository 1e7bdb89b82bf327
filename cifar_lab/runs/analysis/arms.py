"""Arms: groups that differ in a swept setting alone, as a curve over it or at its best value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas

from cifar_lab.config.settings import is_under
from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.runs.analysis.groups import ABSENT, CHOOSE_VALIDATION, Group, sort_key
from cifar_lab.runs.analysis.table import setting_columns
from cifar_lab.runs.metrics import TUNED_BY, lower_is_better

SPARSITY = "sparsity"
_OF_THE_DATA = ("selection", "test_images", "data")


@dataclass(frozen=True)
class Arm:
    settings: dict[str, str]
    """Those that stand for it in tables and legends."""
    groups: list[Group]

    @property
    def label(self) -> str:
        own = (f"{key}={value}" for key, value in self.settings.items() if value != ABSENT)
        return " ".join(own) or self.groups[0].name


def number(text: str) -> float | None:
    is_text, value, _ = sort_key(text)
    return None if is_text or math.isinf(value) else value


def setting_called(typed: str, groups: list[Group]) -> str:
    """The key of a setting that differs. `optimizer` stands for `optimizer.name`."""
    known = list(groups[0].differing)
    for key in (f"{typed}.name", typed):
        if key in known:
            return key
    if typed == "seed":
        raise CifarLabError("Seeds are repeats, which a report averages. Name another setting.")
    choices = f"They differ in: {', '.join(known)}." if known else "Sweep it first."
    raise CifarLabError(
        f"The finished runs do not differ in {typed!r}.{did_you_mean(typed, known)} {choices}"
    )


def axis_called(typed: str, groups: list[Group]) -> str:
    """The key of a setting over which there are curves, or the measured sparsity."""
    if typed == SPARSITY:
        if lacking := [g.label for g in groups if g.rows[SPARSITY].isna().all()]:
            raise CifarLabError(f"The runs of {lacking[0]} have no sparsity. Leave them out.")
        return typed
    key = setting_called(typed, groups)
    if key in groups[0].tuned:
        raise CifarLabError(f"{key} is tuned away, so draw the curves over another setting.")
    if all(number(group.differing[key]) is None for group in groups):
        raise CifarLabError(f"A curve needs numbers, and {key} is {groups[0].differing[key]}.")
    curves_over(groups, key)  # fail now, and not when the tables have been printed
    return key


def place_on(key: str, group: Group) -> str:
    """Its value on an axis."""
    return f"{round(group.estimate(key).mean, 4):g}" if key == SPARSITY else group.differing[key]


def curves_over(groups: list[Group], key: str) -> list[Arm]:
    """Each in the order of the setting. A group that has no number there is an arm of its own."""
    if key == SPARSITY:
        return _curves_over_sparsity(groups)
    curves = []
    for arm in _arms(groups, [key], [*_following(groups, [key]), *groups[0].tuned]):
        ordered = sorted(arm.groups, key=lambda group: sort_key(group.differing[key]))
        levels = [group for group in ordered if number(group.differing[key]) is None]
        curves += [Arm(arm.settings | {key: level.differing[key]}, [level]) for level in levels]
        if points := [group for group in ordered if number(group.differing[key]) is not None]:
            curves.append(Arm(arm.settings, points))
    return curves


def _curves_over_sparsity(groups: list[Group]) -> list[Arm]:
    """They follow the setting that moves it most. Groups that are as sparse are never joined."""

    def place(group: Group) -> float:
        return float(place_on(SPARSITY, group))

    choices = [[Arm(group.settings, [group]) for group in groups]]
    for key in (key for key in groups[0].differing if key not in groups[0].tuned):
        with suppress(CifarLabError):  # no two groups differ in it alone
            arms = _arms(groups, [key], [*_following(groups, [key]), *groups[0].tuned])
            if all(len({*map(place, arm.groups)}) == len(arm.groups) for arm in arms):
                choices.append([Arm(arm.settings, sorted(arm.groups, key=place)) for arm in arms])
    return max(
        choices, key=lambda arms: max(place(a.groups[-1]) - place(a.groups[0]) for a in arms)
    )


def tuned(
    groups: list[Group], typed: str | Sequence[str], by: str
) -> tuple[list[Group], list[str]]:
    """Each arm's group with the best mean on validation, the first of equals; and notes."""
    if by not in TUNED_BY:
        raise CifarLabError(
            f"Cannot tune by {by}. A value is chosen on validation, by: {', '.join(TUNED_BY)}."
        )
    typed = [typed] if isinstance(typed, str) else typed
    # A short search may have drawn one value alone of some setting.
    idle = set(setting_columns(groups[0].rows)) - {"seed", *groups[0].differing}
    typed = [one for one in typed if not {one, f"{one}.name"} & idle] or typed
    keys = list(dict.fromkeys(setting_called(one, groups) for one in typed))
    if unfair := [key for key in keys if key in (*CHOOSE_VALIDATION, *_OF_THE_DATA)]:
        raise CifarLabError(f"{unfair[0]} changes the validation set, so it cannot be tuned.")
    along = _following(groups, keys)
    arms, chosen = _arms(groups, keys, along), []
    notes = [f"Each arm is shown at the {' and '.join(keys)} with the best mean {by}."]
    for arm in arms:
        best = _best(arm, by)
        edges = dict(_edges(arm, best, keys))
        notes += (
            f"Warning: the best {key} of {arm.label}, {best.differing[key]}, is at the edge of the "
            f"grid. Try {side} values, which may be better."
            for key, side in edges.items()
        )
        own = best.settings | {key: best.differing[key] for key in keys}
        facts = {"tried": len(arm.groups), "at_edge": " ".join(edges), by: best.estimate(by).mean}
        chosen.append(replace(best, settings=own, tuned=(*keys, *along), facts=facts))
    counts = sorted({len(arm.groups) for arm in arms})
    if len(counts) > 1:
        notes.append(
            f"The arms were tried at {counts[0]} to {counts[-1]} values, which favours those with "
            "more."
        )
    return chosen, notes


def _best(arm: Arm, by: str) -> Group:
    if len(arm.groups) == 1:
        return arm.groups[0]
    if any(group.rows["val_accuracy"].isna().any() for group in arm.groups):
        raise CifarLabError(
            f"Some runs of {arm.label} have no validation score, and a value is never chosen on "
            "the test set. Train them with data.val_size=5000."
        )
    whole = [group for group in arm.groups if by in group.rows and group.rows[by].notna().all()]
    if not whole:  # a run that diverged has no loss
        raise CifarLabError(f"No group of {arm.label} has a {by} for every seed. Tune by another.")
    return (min if lower_is_better(by) else max)(whole, key=lambda group: group.estimate(by).mean)


def _edges(arm: Arm, best: Group, keys: list[str]) -> Iterator[tuple[str, str]]:
    """Nothing lies below a weight decay of 0, so that is no edge."""
    for key in keys:
        own = number(best.differing[key])
        tried = {n for group in arm.groups if (n := number(group.differing[key])) is not None}
        if len(tried) > 1 and own == max(tried):
            yield key, "higher"
        elif len(tried) > 1 and own == min(tried) != 0:
            yield key, "lower"


def _arms(groups: list[Group], keys: list[str], along: list[str]) -> list[Arm]:
    members: dict[tuple[str, ...], list[Group]] = defaultdict(list)
    others = _table(groups).drop(columns=[*keys, *along])
    for group, row in zip(groups, others.to_numpy(), strict=True):
        members[tuple(row)].append(group)
    if len(members) == len(groups):
        also = ", ".join(key for key in others if others[key].nunique() > 1)
        raise CifarLabError(
            f"No two groups differ in {' and '.join(keys)} alone. They also differ in: {also}."
        )
    arms = [
        Arm({k: v for k, v in own[0].settings.items() if k in others}, own)
        for own in members.values()
    ]
    names = [group.name for group in groups]
    return sorted(
        arms,
        key=lambda arm: (
            names.index(arm.settings.get("name", names[0])),
            [*map(sort_key, arm.settings.values())],
        ),
    )


def _following(groups: list[Group], keys: list[str]) -> list[str]:
    """What changes with these settings, and so tells no arms apart.

    That is a choice's own section, a number that is tied to the setting (which two values would
    not show), and what a setting of the data makes of the data.
    """
    table = _table(groups)

    def follows(other: str, key: str) -> bool:
        if other in _OF_THE_DATA:
            return is_under(key, "data")
        pairs = table.loc[table[key] != ABSENT, [key, other]].drop_duplicates()
        if key.endswith((".name", "._target_")):
            return pairs[key].is_unique and is_under(other, key.rpartition(".")[0])
        is_tied = pairs[key].is_unique and pairs[other].is_unique and len(pairs) > 2
        return is_tied and None not in map(number, pairs[other])

    found: list[str] = []
    for other in reversed(table.columns.drop(keys)):  # a selection before the data that it is of
        is_needed = table.drop(columns=[*found, other]).duplicated().any()
        if not is_needed and any(follows(other, key) for key in keys):
            found.append(other)
    return found


def _table(groups: list[Group]) -> pandas.DataFrame:
    """With the name that the user gave, as a group's own may be numbered, or be its model's."""
    given = ["".join(set(group.rows["name"][group.rows["named"].astype(bool)])) for group in groups]
    return pandas.DataFrame([group.differing for group in groups], dtype=object).assign(name=given)
