"""Every run with its state, for watching a sweep from another shell. It only reads."""

import os
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from cifar_lab.errors import CifarLabError
from cifar_lab.runs.analysis.table import find_runs
from cifar_lab.runs.code_copy import modules_of
from cifar_lab.runs.directory import SUMMARY_FILE, is_alive
from cifar_lab.runs.identity import Identity, targets_of
from cifar_lab.runs.migration import UNKNOWN
from cifar_lab.runs.run import Run
from cifar_lab.runs.user_code import SCRIPT, Code
from cifar_lab.text import format_bytes, format_table, plural, printable

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))


def list_runs(*roots: Path) -> str:
    paths = {path.resolve(): path for root in roots for path in find_runs(root)}.values()
    if not paths:
        raise CifarLabError(f"There is no run below {', '.join(map(str, roots))}.")
    find_code = cache(Code.find)
    rows, sizes, remarks = [], [], {}
    for path in paths:
        run, facts = Run(path), ["damaged", "-", "-", "-"]
        try:
            identity = run.identity
            code = _code(identity, find_code(_modules(identity)))
            state = run.status + " (copy)" * ("reused_from" in run.summary)
            facts = [state, _progress(run), _age(run), code]
            problem = run.summary.get("error")
        except (CifarLabError, KeyError, TypeError, ValueError) as error:
            problem = str(error)
            if not (path / SUMMARY_FILE).exists() and is_alive(path):
                facts[0], problem = "starting", None
        sizes.append(_size(path))
        name = path.relative_to(roots[0]) if len(roots) == 1 and path != roots[0] else path
        rows.append([printable(str(cell)) for cell in (*facts, format_bytes(sizes[-1]), name)])
        if problem:
            remarks[name] = str(problem).partition("\n")[0]
    states = [row[0] for row in rows]
    counts = ", ".join(f"{states.count(state):,} {state}" for state in dict.fromkeys(states))
    table = format_table([["state", "steps", "age", "code", "size", "run"], *rows])
    total = f"{plural(len(rows), 'run')} in {format_bytes(sum(sizes))}: {counts}."
    return "\n".join([table, "", total, *(printable(f"{k}: {v}") for k, v in remarks.items())])


def _progress(run: Run) -> str:
    """The summary has the last checkpoint's step, and a live run is further on."""
    steps, planned = run.summary["steps"], run.summary.get("planned_steps")
    if run.status == "running":
        with suppress(CifarLabError):  # it may have no row yet
            steps = max([steps, *run.metrics["step"]])
    return "-" if planned is None else f"{steps:,}/{planned:,}"


def _age(run: Run) -> str:
    if not (started := run.summary.get("started")):
        return "-"
    seconds = max((datetime.now(UTC) - datetime.fromisoformat(started)).total_seconds(), 0)
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f} {unit}"


def _modules(identity: Identity) -> tuple[str, ...]:
    """A script's or a notebook's targets cannot be looked up from here."""
    names = (*targets_of(identity.config), *modules_of(identity.code))
    return tuple(name for name in names if not name.startswith(SCRIPT))


def _code(identity: Identity, now: Code) -> str:
    """Against what this shell would import, which is read and never run."""
    present = replace(identity, code=now.digests, libraries=now.libraries)
    names = [change.name for change in present.changes_since(identity) if change.part == "code"]
    unknown = [name for name in names if name == UNKNOWN or name.startswith(SCRIPT)]
    gone = [name for name in names if name not in (*now.digests, *now.libraries, *unknown)]
    if changed := [name for name in names if name not in (*unknown, *gone)]:
        return f"changed: {', '.join(changed)}"
    if gone or unknown:
        return f"not here: {', '.join(gone)}" if gone else "unknown"
    return "same" if identity.code or identity.libraries else "-"


def _size(run: Path) -> int:
    total = 0
    for folder, _, files in os.walk(run):
        for file in files:
            with suppress(OSError):  # a live run replaces its files
                total += Path(folder, file).lstat().st_size
    return total
