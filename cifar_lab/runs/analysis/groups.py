"""Runs grouped over their seeds, and labelled by what tells the groups apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas

from cifar_lab.config.settings import is_under, spell
from cifar_lab.runs.analysis.statistics import Estimate, estimate
from cifar_lab.runs.analysis.table import setting_columns
from cifar_lab.runs.evaluations import StoredEvaluation
from cifar_lab.runs.identity import Identity, matters, paths_in, targets_of
from cifar_lab.runs.migration import UNKNOWN
from cifar_lab.runs.predictions import Predictions, average_predictions, read_predictions
from cifar_lab.runs.run import Run
from cifar_lab.text import plural

ABSENT = "-"
CHOOSE_VALIDATION = (
    "data.val_size", "data.subset", "data.folds", "data.fold", "data.split_seed", "data.labels",
    "trainer.limit_val_batches",
)  # fmt: skip
_MET = ("precision", "test_images", "data", "selection")
"""What the runs really met, which the same settings do not make the same."""
_MOST_COLUMNS = 3
"""Settings that change together are shown side by side if they are no more than this."""


@dataclass(frozen=True)
class Group:
    """Finished runs that differ in their seed alone."""

    name: str
    settings: dict[str, str]
    """Those that stand for the group in tables and legends."""
    differing: dict[str, str]
    """Its value of every setting in which any groups differ."""
    rows: pandas.DataFrame
    tuned: tuple[str, ...] = ()
    """The settings in which it was chosen as the best of its arm."""
    evaluation: StoredEvaluation | None = None
    """Where the metric is from a stored evaluation, one that was made as this group's were."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Further columns of its row, on those two."""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or self.name

    @cached_property
    def runs(self) -> list[Run]:
        return [Run(path) for path in self.rows["path"]]

    @cached_property
    def scored_on(self) -> tuple[Any, ...]:
        if self.evaluation:
            return (self.evaluation.identity,)
        return tuple(self.rows[["tested_on", "test_images"]].fillna(0).iloc[0])

    def by_seed(self, figure: str) -> dict[int, float]:
        pairs = zip(self.rows["seed"], self.rows[figure], strict=True)
        return {seed: value for seed, value in pairs if not math.isnan(value)}

    def estimate(self, figure: str) -> Estimate:
        return estimate(list(self.by_seed(figure).values()))

    def ensemble(self) -> Predictions:
        return average_predictions(map(read_predictions, self.rows["path"]))


def group_runs(runs: pandas.DataFrame) -> tuple[list[Group], list[str]]:
    """The groups, in the order of their settings, and notes on how they were made."""
    values = _differing_settings(runs)
    names, order = _names(runs, values), _telling_keys(values)
    values = values.assign(name=names)
    recipes = pandas.Series(map(tuple, values.to_numpy()), values.index)
    members = [rows.index for _, rows in recipes.groupby(recipes, sort=False)]
    members.sort(key=lambda rows: _place(values.loc[rows[0]], order))
    table = values.loc[[rows[0] for rows in members]].copy()
    has_own_names = bool((names != runs["model.name"]).any())
    keys = _label_keys(table, has_own_names)
    if keys is None:
        keys, table["name"] = ["name"], _numbered(list(table["name"]))

    groups, notes = [], []
    for index, row in zip(members, table.to_dict("records"), strict=True):
        rows, settings = runs.loc[index], {key: row[key] for key in keys}
        name = row.pop("name")
        groups.append(Group(name, settings, row, rows.drop_duplicates("seed", keep="last")))
        if repeats := len(rows) - len(groups[-1].rows):
            notes.append(
                f"{groups[-1].label}: left out {plural(repeats, 'run')} whose seed a later run "
                "repeats, as a repeat is no new evidence."
            )
    if "name" in keys:
        rank = {name: place for place, name in enumerate(table["name"].unique())}
        groups.sort(key=lambda group: rank[group.name])
    if along := _tagging_along(table, keys):
        notes.insert(0, f"These differ too, along with the settings shown: {', '.join(along)}.")
    return groups, notes


def behind_names(groups: list[Group]) -> pandas.DataFrame:
    """The settings that the names stand for, with a row for each and a column for each name."""
    shown = groups[0].settings
    if "name" not in shown:
        return pandas.DataFrame()
    table = pandas.DataFrame([group.differing for group in groups], [g.name for g in groups])
    by_name = table.groupby(level=0, sort=False)
    fixed = table.columns[(by_name.nunique() == 1).all()] if table.size else []
    return by_name.first()[[k for k in fixed if k not in shown and _is_worth_listing(k)]].T


def sort_key(spelled: str) -> tuple[bool, float, str]:
    """Numbers by their value, however they are written, and then text."""
    try:
        number = float(spelled)
    except ValueError:
        number = math.nan
    return (True, 0.0, spelled) if math.isnan(number) else (False, number, "")


def _place(settings: pandas.Series, order: list[str]) -> list[Any]:
    """Built-in parts come before a user's own, since the first group is the baseline."""
    targets = settings[settings.index.str.endswith("._target_")]
    is_own = any("." in target and not target.startswith("cifar_lab.") for target in targets)
    return [is_own, *map(sort_key, settings[[*order, "name"]])]


def _differing_settings(runs: pandas.DataFrame) -> pandas.DataFrame:
    """As text. This goes by arrays, as pandas takes its time over each of so many columns."""
    keys = [key for key in setting_columns(runs) if matters(key) and key != "seed"]
    keys.sort(key=lambda key: (not key.endswith(".name"), not key.endswith("._target_")))
    chosen = runs[[*keys, "precision", "test_images"]]
    spelled = [list(map(_spell_cell, row)) for row in chosen.to_numpy(object)]
    values = pandas.DataFrame(spelled, chosen.index, chosen.columns, dtype=object)
    if "loss._target_" in values:  # the built-in loss has no target
        values["loss._target_"] = values["loss._target_"].replace(ABSENT, "(cross-entropy)")
    values = values.assign(
        data=runs["data"] + " " + runs["fingerprint"], selection=runs["selection"]
    )
    values = _with_identities(list(runs["identity"]), values)
    cells = values.to_numpy()
    return values.loc[:, (cells != cells[0]).any(0)].copy()


def _spell_cell(value: Any) -> str:
    return ABSENT if isinstance(value, float) and math.isnan(value) else spell(value)


def _names(runs: pandas.DataFrame, values: pandas.DataFrame) -> pandas.Series:
    """A run that was given no name takes that of the latest named run with the same settings."""
    recipes = [tuple(row) for row in values.to_numpy()]
    rows = list(zip(recipes, runs["name"], runs["named"], strict=True))
    taken = {recipe: name for recipe, name, named in sorted(rows, key=lambda row: row[2])}
    return pandas.Series([n if named else taken[recipe] for recipe, n, named in rows], runs.index)


def _label_keys(table: pandas.DataFrame, has_own_names: bool) -> list[str] | None:
    """Columns that tell the groups apart and hide no other change; None if they would be many."""
    by_name = ["name"] if table["name"].nunique() > 1 else []
    for start in [by_name] if has_own_names else [[], by_name]:
        keys = _telling_keys(table.drop(columns="name").assign(**table[start]), start)
        if not (hidden := _hidden_keys(table, keys)):
            return keys
    return [*keys, *hidden] if len(keys) - len(by_name) + len(hidden) <= _MOST_COLUMNS else None


def _telling_keys(values: pandas.DataFrame, start: list[str] | None = None) -> list[str]:
    """The settings that each split the runs further."""
    telling = list(start or ())
    groups = len(values[telling].drop_duplicates()) if telling else 1
    for key in values.columns:
        if (split := len(values.drop_duplicates([*telling, key]))) > groups:
            telling.append(key)
            groups = split
    return telling


def _hidden_keys(table: pandas.DataFrame, shown: list[str]) -> list[str]:
    """Changes that the shown settings would get the credit for.

    A name stands for any settings, and a choice such as `optimizer.name` for its own section.
    """
    choices = [key for key in shown if key.endswith((".name", "._target_"))]

    def is_stood_for(key: str) -> bool:
        by = [c for c in choices if is_under(key, c.rpartition(".")[0])]
        by += ["name"] if "name" in shown else []
        return bool(by) and len(table.drop_duplicates([*by, key])) == len(table.drop_duplicates(by))

    return [key for key in table if key not in ("name", *shown, *_MET) and not is_stood_for(key)]


def _tagging_along(table: pandas.DataFrame, shown: list[str]) -> list[str]:
    """What came with a choice, apart from the arguments that only one choice has."""
    parts = [part for _, part in table.groupby("name")] if "name" in shown else [table]
    return [
        key
        for key in table
        if key not in ("name", *shown)
        and _is_worth_listing(key)
        and any(len(set(part[key]) - {ABSENT}) > 1 for part in parts)
    ]


def _is_worth_listing(key: str) -> bool:
    """A setting, and not a `_target_` that a name beside it already stands for."""
    return key not in (*_MET, "model._target_", "optimizer._target_", "scheduler._target_")


def _numbered(names: list[str]) -> list[str]:
    """`wrn (1)` and `wrn (2)`, where one name covers several groups."""
    totals, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if totals[name] > 1 else name)
    return numbered


def _with_identities(
    identities: Sequence[Identity], settings: pandas.DataFrame
) -> pandas.DataFrame:
    """Add all else that runs are known by to their spelled settings. The oldest run comes first."""
    table = settings.assign(
        code=_code_labels(identities),
        history=["; ".join(identity.history) or ABSENT for identity in identities],
    )
    for key in sorted({key for identity in identities for key in identity.transform_orders}):
        orders = [identity.transform_orders.get(key, []) for identity in identities]
        if len(set(map(tuple, orders))) > len(set(map(frozenset, orders))):
            table[key] = list(map(spell, orders))
    for row, identity, texts in zip(table.index, identities, _file_labels(identities), strict=True):
        for key, value in identity.settings(texts).items() if texts else ():
            if key in table and any(own == key or own.startswith(f"{key}.") for own in texts):
                table.loc[row, key] = spell(value)
    _join_what_follows_the_seed(identities, table)
    return table


def _versions(pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """For each (name, digest): the name, and where it has several digests, which version."""
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for name, digest in pairs:
        versions[name][digest] = None
    labels = {}
    for name, digests in versions.items():
        for number, digest in enumerate(digests, 1):
            version = f" v{number}" + " (newest)" * (number == len(digests))
            labels[name, digest] = name + version * (len(digests) > 1)
    return labels


def _code_labels(identities: Sequence[Identity]) -> list[str]:
    """Only the files and libraries that tell runs with the same targets apart."""
    labels = _versions(pair for identity in identities for pair in identity.code.items())
    labels["code", UNKNOWN] = UNKNOWN
    rows = [
        {labels[pair] for pair in identity.code.items()}
        | {f"{name} {version}" for name, version in identity.libraries.items()}
        for identity in identities
    ]
    idle = {label for (name, _), label in labels.items() if label == name}
    libraries = {pair for identity in identities for pair in identity.libraries.items()}
    counts = Counter(name for name, _ in libraries)
    idle |= {f"{name} {version}" for name, version in libraries if counts[name] == 1} | {UNKNOWN}
    by_targets: dict[frozenset[str], list[set[str]]] = defaultdict(list)
    for identity, row in zip(identities, rows, strict=True):
        by_targets[frozenset(targets_of(identity.config))].append(row)
    for alike in by_targets.values():
        idle -= set.union(*alike) - set.intersection(*alike)
    return [", ".join(sorted(row - idle)) or ABSENT for row in rows]


def _file_labels(identities: Sequence[Identity]) -> list[dict[str, str]]:
    """By setting. A file that has moved keeps the path that it had first."""
    paths: dict[str, str] = {}
    digests = []
    for identity in identities:
        own, named = paths_in(identity.config) if identity.files else {}, {}
        for key in identity.files.keys() & own.keys():
            digest = identity.files[key].digest
            named[key] = f"{digest} {own[key]}" if digest == UNKNOWN else digest
            paths.setdefault(named[key], own[key])
        digests.append(named)
    labels = _versions((path, digest) for digest, path in paths.items())
    return [{key: labels[paths[d], d] for key, d in named.items()} for named in digests]


def _join_what_follows_the_seed(identities: Sequence[Identity], table: pandas.DataFrame) -> None:
    """Runs that are alone with their split or their first stage, one for each seed, are repeats."""
    seeds: dict[tuple[str, ...], set[int]] = defaultdict(set)
    rows = [tuple(row) for row in table.to_numpy()]
    for row, identity in zip(rows, identities, strict=True):
        seeds[row].add(identity.config.seed)
    families: dict[Any, dict[Any, Identity]] = defaultdict(dict)
    for index, row, identity in zip(table.index, rows, identities, strict=True):
        if len(seeds[row]) == 1:
            families[identity.family][index] = identity
    for members in (members for members in families.values() if len(members) > 1):
        own, seed_of = table.loc[list(members)], [m.config.seed for m in members.values()]
        keys = [key for key, cells in zip(own, own.to_numpy().T, strict=True) if len({*cells}) > 1]
        is_one_each = len(set(map(tuple, own.to_numpy()))) == len(set(seed_of))
        if is_one_each and all(_follows(key, list(members.values())) for key in keys):
            for key in keys:
                # One run's digest would set apart groups that began with different seeds.
                text = "by seed" if key == "selection" else _template(list(own[key]), seed_of)
                table.loc[own.index, key] = text


def _follows(key: str, members: list[Identity]) -> bool:
    if key == "data.split_seed":
        return all(m.config.data.split_seed == m.config.seed for m in members)
    if key == "selection":
        return len({(m.config.data.split_seed, *m.files.values()) for m in members}) > 1
    by_seed = {m.config.seed: spell(m.settings({}).get(key)) for m in members}
    return len(set(by_seed.values())) == len(by_seed) and key != "precision"


def _template(texts: list[str], seeds: list[int]) -> str:
    """`pre/s${seed}`, where there is such a pattern."""
    for found in re.finditer(f"(?={seeds[0]})", texts[0]):
        before, after = texts[0][: found.start()], texts[0][found.start() + len(str(seeds[0])) :]
        if texts == [f"{before}{seed}{after}" for seed in seeds]:
            return f"{before}${{seed}}{after}"
    return f"{texts[seeds.index(min(seeds))]} and so on, by seed"
