"""What a comparison must know of how its runs came about: in rounds of seeds, or as copies."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas
from pydantic import AwareDatetime, BaseModel, ValidationError

from cifar_lab.config.schema import SeedLimit
from cifar_lab.config.schema.fields import Count, NonNegative
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading, write_atomically
from cifar_lab.runs.analysis.groups import Group
from cifar_lab.runs.directory import ROUNDS_FILE, read_summary
from cifar_lab.runs.metrics import is_share
from cifar_lab.text import plural

_RULE = "stopping_rule"
"""The column that holds each run's Rule, or None."""


class Rule(BaseModel):
    """How `seed=auto` decided on an arm's seeds. Each run has it, and so takes it along."""

    metric: str
    negligible: NonNegative
    max_seeds: SeedLimit
    first_max_seeds: SeedLimit
    comparisons: Count
    baseline: list[str]
    """The identities of its runs."""
    began: AwareDatetime

    @classmethod
    def of(cls, run: Path) -> "Rule | None":
        if not (path := run / ROUNDS_FILE).exists():
            return None
        try:
            with reading(path):
                return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise CifarLabError(f"{path} is damaged. Repeat its sweep, or restore it.") from None

    def asked(self, metric: str, baseline: Group) -> bool:
        """Whether the sweep compared on this metric, and with this group."""
        digests = (identity.digest for identity in baseline.rows["identity"])
        return metric == self.metric and not set(self.baseline).isdisjoint(digests)

    def write(self, run: Path) -> None:
        write_atomically(run / ROUNDS_FILE, f"{self.model_dump_json(indent=2)}\n".encode())


def rule_of(group: Group) -> Rule | None:
    return _latest(group.rows.get(_RULE, ()))


def on_stopping(groups: list[Group], metric: str, comparisons: int) -> Iterator[str]:
    if not (rules := list(filter(None, map(rule_of, groups)))):
        return
    most = " or ".join(map(str, sorted({rule.max_seeds for rule in rules})))
    yield (
        f"seed=auto chose the number of seeds, up to {most}, and the intervals are wider so as to "
        "hold under that stopping. A difference is over the seeds that both groups have. One that "
        "ended its arm early tends to be overstated, so go by its interval."
    )
    for size in sorted({rule.negligible for rule in rules if rule.metric == metric} - {0}):
        spelled = f"{100 * size:g} points" if is_share(metric) else f"{size:g}"
        yield f'"negligible" means that the whole interval lies within {spelled} of zero.'
    if any(rule.max_seeds != rule.first_max_seeds for rule in rules):
        yield (
            "sweep.max_seeds was changed after results were known, so the chance of a false "
            "finding is somewhat above 5%."
        )
    if comparisons > max(rule.comparisons for rule in rules):
        yield (
            "There are more comparisons here than one sweep made, so the intervals are wider than "
            'the sweep\'s own. A verdict "in its sweep" holds by those narrower ones alone.'
        )


def _latest(rules: Iterable[Rule | None]) -> Rule | None:
    return max(filter(None, rules), key=lambda rule: rule.began, default=None)


def with_origins(
    runs: pandas.DataFrame, values: pandas.Series
) -> tuple[pandas.DataFrame, list[str]]:
    """The runs with their rules, and each of them once; and notes on the copies among them."""
    rules = pandas.Series([Rule.of(Path(path)) for path in runs["path"]], runs.index, object)
    is_copy = runs["path"].map(lambda path: "reused_from" in read_summary(Path(path)))
    runs, is_marked, spare = runs.copy(), is_copy | rules.notna(), []
    families = runs["identity"].map(lambda identity: identity.family) if is_marked.any() else None
    for _, repeats in () if families is None else runs.groupby(families):
        if not is_marked[repeats.index].any():
            continue
        # A new name must neither divide an arm's rounds nor show a shared run in two groups.
        last = repeats.sort_values("named", kind="stable").iloc[-1]
        runs.loc[repeats.index, ["name", "named"]] = [last["name"], last["named"]]
        for _, equal in repeats.groupby(repeats["identity"].map(lambda identity: identity.digest)):
            rules.update(pandas.Series(dict.fromkeys(equal.index, _latest(rules[equal.index]))))
            for _, same in equal.groupby("started"):  # one may have been evaluated, and one not
                spare += sorted(same.index, key=lambda row: bool(pandas.isna(values[row])))[1:]
    notes = {
        f"Counted {plural(len(spare), 'run')} once, though several folders have a copy.": spare,
        "Some runs are copies of earlier ones, so their times were measured then.": is_copy.any(),
    }
    return runs.assign(**{_RULE: rules}).drop(spare), [text for text in notes if notes[text]]
