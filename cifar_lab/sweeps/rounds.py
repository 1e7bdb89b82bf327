"""`seed=auto`: seeds in rounds over all arms, until each is settled against the first."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.schema import Config, SweepConfig
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.rounds import Rule
from cifar_lab.runs.analysis.sequential import FIRST_LOOK
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.metrics import is_share
from cifar_lab.runs.reports import cells
from cifar_lab.sweeps.jobs import SweepJob
from cifar_lab.sweeps.space import Space
from cifar_lab.text import plural, shell_line

Arm = tuple[SweepJob, ...]
"""The jobs of one combination of settings, by seed."""
_OPEN = ("within noise", "cannot tell")
_FAILED = "given up, as a job failed"
_LARGEST_SHARE = 0.1
_NO_ARMS = (
    "seed=auto needs something to compare, such as optimizer=adam,sgd, whose first value is the "
    "baseline. For repeats of one setting, list the seeds: seed=0,1,2"
)


def check_rounds(space: Space, base: Config, searches: bool) -> None:
    metric, negligible = base.sweep.metric, base.sweep.negligible
    if searches:
        raise CifarLabError("A search keeps one seed. Use seed=auto afterwards, on what it found.")
    if all(len(space.values(key)) == 1 for key in space.varied):
        raise CifarLabError(_NO_ARMS)
    if is_share(metric) and negligible >= _LARGEST_SHARE:
        raise CifarLabError(
            f"sweep.negligible={negligible:g} would be {100 * negligible:g} points of {metric}. "
            f"For {negligible:g} points, write {negligible / 100:g}."
        )


def arms_of(jobs: Sequence[SweepJob], seeds: int) -> list[Arm]:
    """From a grid whose last axis is the seed. Equal arms count once."""
    arms: dict[Path, Arm] = {}
    for start in range(0, len(jobs), seeds):
        arms.setdefault(jobs[start].directory, tuple(jobs[start : start + seeds]))
    if len(arms) < 2:
        raise CifarLabError(_NO_ARMS)
    return list(arms.values())


def run_rounds(
    arms: Sequence[Arm],
    sweep: SweepConfig,
    sweep_dir: Path,
    execute: Callable[[Sequence[SweepJob], int], None],
) -> str:
    """Return the answers in words.

    The decisions are the report's own verdicts on the sweep's directory. The runs there are all
    the state that there is, so a sweep that is repeated goes on as an unbroken one would.
    """
    rule, others = _rule(arms, sweep), range(1, len(arms))
    console.say(
        f"Comparing {sweep.metric} with that of {_title(arms[0])}, in {FIRST_LOOK} to "
        f"{sweep.max_seeds} seeds."
    )
    seeds = [
        max([FIRST_LOOK, *(n for n, job in enumerate(arm, 1) if job.status == "finished")])
        for arm in arms
    ]
    begun, due = [0] * len(arms), list(others)
    while due:
        seeds[0] = max(seeds)
        execute([job for i, arm in enumerate(arms) for job in arm[begun[i] : seeds[i]]], sum(begun))
        begun, taken = list(seeds), [arm[:count] for arm, count in zip(arms, seeds, strict=True)]
        findings = _judge(taken, rule, sweep_dir)
        console.say("\n" + "\n".join(findings[i][1] for i in due), style="bold")
        unsettled = [i for i in others if findings[i][0] in _OPEN and seeds[i] < sweep.max_seeds]
        due = [i for i in unsettled if seeds[i] == min(seeds[j] for j in unsettled)]
        for i in due:
            seeds[i] += 1
    metric = [] if sweep.metric == SweepConfig().metric else ["--metric", sweep.metric]
    return "\n".join([
        f"Against {_title(arms[0])}, on {sweep.metric}, in {plural(sum(seeds), 'run')}:",
        *(f"  {findings[i][1]}" for i in others),
        f"To compare: python -m cifar_lab.report {shell_line(str(sweep_dir), *metric)}",
    ])  # fmt: skip


def _rule(arms: Sequence[Arm], sweep: SweepConfig) -> Rule:
    earlier = None
    with suppress(CifarLabError):  # it is about to be written anew
        earlier = Rule.of(arms[0][0].directory)
    return Rule(
        metric=sweep.metric,
        negligible=sweep.negligible,
        max_seeds=sweep.max_seeds,
        first_max_seeds=earlier.first_max_seeds if earlier else sweep.max_seeds,
        comparisons=len(arms) - 1,
        baseline=[],  # until it has runs
        began=datetime.now(UTC),
    )


def _judge(arms: Sequence[Arm], rule: Rule, sweep_dir: Path) -> list[tuple[str, str]]:
    """For each arm, its verdict and a line that tells of it."""
    finished = [[job.directory for job in arm if job.status == "finished"] for arm in arms]
    if len(finished[0]) < len(arms[0]):
        raise CifarLabError("A job of the baseline failed, so no arm can be compared. See above.")
    rule = rule.model_copy(update={"baseline": [Run(path).identity.digest for path in finished[0]]})
    for path in itertools.chain(*finished):
        rule.write(path)
    comparison = compare(load_runs(sweep_dir), rule.metric)
    if (count := comparison.comparisons) > rule.comparisons:  # earlier versions of an arm count
        return _judge(arms, rule.model_copy(update={"comparisons": count}), sweep_dir)
    row_of = {path: row for row, g in enumerate(comparison.groups) for path in g.rows["path"]}
    columns, findings = cells.differences(comparison), []
    for arm, paths in zip(arms, finished, strict=True):
        if len(paths) < len(arm):
            findings.append((_FAILED, f"{_title(arm)}: {_FAILED}."))
            continue
        if len(rows := {row_of.get(path) for path in paths}) > 1 or (row := rows.pop()) is None:
            raise CifarLabError(
                f"The runs of {_title(arm)} differ in more than their seed, so they cannot be "
                f"taken together. `python -m cifar_lab.report {shell_line(str(sweep_dir))}` shows "
                "in what. If you edited code meanwhile, repeat the command."
            )
        if comparison.groups[row].rows[rule.metric].isna().any():
            problem = f"{_title(arm)}: given up, as a run has no {rule.metric}."
            if arm is arms[0]:
                raise CifarLabError(f"{problem} Choose another sweep.metric.")
            findings.append((_FAILED, problem))
            continue
        verdict = columns["verdict"][row] if columns else "baseline"
        line = f"{_title(arm)}: {'not settled' if verdict in _OPEN else verdict}"
        line += f" after {len(arm)} seeds"
        if columns and columns["its interval"][row] != cells.MISSING:
            unit = " points" if is_share(rule.metric) else ""
            line += f", {columns['difference'][row]}{unit} ({columns['its interval'][row]})"
        findings.append((verdict, f"{line}."))
    return findings


def _title(arm: Arm) -> str:
    return " ".join(f"{key}={value}" for key, value in arm[0].swept.items() if key != "seed")
