"""The identities of many runs as a table of words, in which repeats have equal rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas

from cifar_lab.config.settings import spell
from cifar_lab.runs.identity import Identity, paths_in, targets_of
from cifar_lab.runs.migration import UNKNOWN

ABSENT = "-"
_ORDER = "data.augment.transforms"


def labels_of(identities: Sequence[Identity], settings: pandas.DataFrame) -> pandas.DataFrame:
    """Add all else that runs are known by to their spelled settings. The oldest run comes first."""
    table = settings.assign(
        code=_code_labels(identities),
        history=["; ".join(identity.history) or ABSENT for identity in identities],
    )
    orders = [list(identity.config.data.augment.transforms) for identity in identities]
    if len(set(map(tuple, orders))) > len(set(map(frozenset, orders))):
        table[_ORDER] = list(map(spell, orders))
    for row, identity, texts in zip(table.index, identities, _file_labels(identities), strict=True):
        for key, value in identity.settings(texts).items() if texts else ():
            if key in table and any(own == key or own.startswith(f"{key}.") for own in texts):
                table.loc[row, key] = spell(value)
    _join_what_follows_the_seed(identities, table)
    return table


def _numbered(pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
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
    labels = _numbered(pair for identity in identities for pair in identity.code.items())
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
    labels = _numbered((path, digest) for digest, path in paths.items())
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
    for members in families.values():
        own, seed_of = table.loc[list(members)], [m.config.seed for m in members.values()]
        keys = [key for key in own if own[key].nunique() > 1]
        is_one_each = len(own.drop_duplicates()) == len(set(seed_of))
        if is_one_each and all(_follows(key, list(members.values())) for key in keys):
            for key in keys:
                table.loc[own.index, key] = _template(list(own[key]), seed_of)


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
    return f"{texts[0]} and so on, by seed"
