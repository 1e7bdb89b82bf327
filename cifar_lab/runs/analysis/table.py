"""A tree of runs as one pandas table."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas

from cifar_lab.config.loading.saved import CONFIG_FILE
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import flatten, is_under, spell
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.runs.directory import CHECKPOINTS, CODE, LOG_FILE, SUMMARY_FILE
from cifar_lab.runs.identity import DEFAULTS
from cifar_lab.runs.metrics import FIGURES, is_figure
from cifar_lab.runs.migration import tested_on
from cifar_lab.runs.run import Run

FACTS = (
    "path", "status", "error", "started", "data", "fingerprint", "hardware", "strategy", "devices",
    "precision", "name", "named", "selection", "tested_on", "outside_data", "identity",
    "evaluations",
)  # fmt: skip
"""`named` is false where the config has no name, and `name` is our guess."""


def load_runs(*paths: str | os.PathLike[str]) -> pandas.DataFrame:
    """A row for each run at or below the paths: its facts, its figures, and every setting.

    The results of its stored evaluations are figures too, as `NAME/KEY`.
    A run that cannot be read has the status `damaged`, and the reason under `error`.
    """
    found = {path.resolve(): path for root in paths for path in find_runs(user_path(root))}
    # As objects, so that a setting of 1 does not turn into 1.0 beside a missing one.
    table = pandas.DataFrame([_row(Run(path)) for path in found.values()], dtype=object)
    figures = dict.fromkeys([*FIGURES, *figure_columns(table)], float)
    table = table.reindex(columns=[*FACTS, *figures, *setting_columns(table)]).astype(figures)
    return table.copy()  # which joins pandas' many blocks, or adding a column would warn


def figure_columns(table: pandas.DataFrame) -> list[str]:
    return [*filter(is_figure, table.columns), *_evaluated(table)]


def setting_columns(table: pandas.DataFrame) -> list[str]:
    others = {*FACTS, *_evaluated(table)}  # an evaluation may be called `data.noisy`
    return [c for c in table.columns if c not in others and c.split(".")[0] in Config.model_fields]


def _evaluated(table: pandas.DataFrame) -> list[str]:
    starts = tuple({f"{name}/" for own in table.get("evaluations", ()) for name in own})
    return [column for column in table.columns if column.startswith(starts)]


def find_runs(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        raise CifarLabError(f"{root} is not a directory. Name a run, or a folder with runs below.")
    for folder, children, files in os.walk(root):
        children[:] = sorted(set(children) - ({CODE} if SUMMARY_FILE in files else set()))
        has_traces = LOG_FILE in files or CHECKPOINTS in children
        if SUMMARY_FILE in files or (CONFIG_FILE in files and has_traces):
            yield Path(folder)


def _row(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"path": run.path, "evaluations": {}}
    try:
        row |= _settings(run)
        row |= _results(run)
    except CifarLabError as error:
        row |= {"status": "damaged", "error": str(error)}
    except (KeyError, TypeError, ValueError) as error:
        row |= {"status": "damaged", "error": f"{SUMMARY_FILE} is incomplete: {error!r}"}
    return row


def _settings(run: Run) -> dict[str, Any]:
    """A run from before a setting existed had what is now its default."""
    config = run.config
    own = [key for key in ("optimizer", "scheduler", "loss") if "_target_" in config.get(key, ())]
    settings = {k: v for k, v in DEFAULTS.items() if not is_under(k, *own)} | flatten(config)
    cells = {key: spell(v) if isinstance(v, list) else v for key, v in settings.items()}
    return cells | {"name": run.name, "named": config.get("name") is not None}


def _results(run: Run) -> dict[str, Any]:
    summary = run.summary
    figures = {k: float(v) for k, v in summary.items() if is_figure(k) and v is not None}
    copied = ("error", "started", "strategy", "devices", "precision", "outside_data")
    row = figures | {key: summary.get(key) for key in copied} | {"status": run.status}
    row["identity"], row["evaluations"] = run.identity, run.evaluations
    for name, evaluation in run.evaluations.items():
        row |= {f"{name}/{key}": value for key, value in evaluation.results.items()}
    if "data" in summary or run.status == "finished":
        data = summary["data"]
        row["data"], row["hardware"] = data["description"], summary["hardware"]["name"]
        row["fingerprint"] = data["fingerprint"]["train"][:8] + data["fingerprint"]["test"][:8]
        row["tested_on"] = tested_on(data)[:16]
        row["selection"] = data.get("selection", "")[:8]
    if seconds := summary.get("train_seconds"):
        timed_steps = summary["steps"] - (summary.get("compile_steps") or 0)
        if timed_steps > 0:
            row["epoch_seconds"] = seconds * summary["steps_per_epoch"] / timed_steps
    return row
