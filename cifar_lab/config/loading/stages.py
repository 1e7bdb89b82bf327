"""How a run names an earlier stage: `RUN@STEP`, and a sweep that stands for its seed's run."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from cifar_lab.config.loading.saved import CONFIG_FILE, SUMMARY_FILE, read_settings
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path

CHECKPOINTS = "checkpoints"
STEP = "step-"
"""With its number, the name of a checkpoint of `trainer.save_at_steps`."""
_AT = re.compile(r"(.+)@([0-9]{1,18}|last)", re.DOTALL)


def source_path(source: str | os.PathLike[str]) -> Path:
    """The path, or for `RUN@STEP` that step's checkpoint."""
    path, step = _split(os.fspath(source))
    return path if step is None else path / CHECKPOINTS / f"{STEP}{step}.ckpt"


def take_own_stages(settings: dict[str, Any], is_whole: bool) -> None:
    """In `init_from` and in any `FOLDER@STEP`, put the seed's run in place of a folder of runs.

    Unless the settings are whole, their seed may not be the job's, so it need not have a run.
    """

    def settled(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: settled(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [settled(item, key) for item in value]
        if not (isinstance(value, str) and value):
            return value
        if key == "init_from" or ("." in key and _AT.fullmatch(value)):
            try:
                return _of_seed(value, settings.get("seed"), key)
            except CifarLabError:
                if is_whole:
                    raise
        return value

    settings.update({key: settled(value, key) for key, value in settings.items()})


def _split(text: str) -> tuple[Path, int | None]:
    """A file or a folder whose own name ends in `@500` comes first."""
    found = _AT.fullmatch(text)
    if not found or os.path.exists(user_path(text)):  # noqa: PTH110 (the text may be no path)
        return user_path(text), None
    return user_path(found[1]), None if found[2] == "last" else int(found[2])


def _of_seed(text: str, seed: object, key: str) -> str:
    path, step = _split(text)
    is_literal = path == user_path(text)
    if _is_run(path):
        return text if is_literal or step is not None else str(path)
    if is_literal and key != "init_from":
        return text
    found = []
    with suppress(OSError, ValueError):
        found = sorted(path.iterdir() if path.exists() else path.parent.glob(path.name))
    if not (runs := list(filter(_is_run, found))):
        return text
    own = _finished_with(seed, runs, step)
    if not own:
        raise CifarLabError(
            f"{key}={text} has no finished run with seed={seed}. Train that seed there first, or "
            "name one run. With seed=auto, every seed below sweep.max_seeds needs one."
        )
    if len(own) > 1:
        raise CifarLabError(
            f"{key}={text} has {len(own)} runs with seed={seed}: {', '.join(r.name for r in own)}. "
            f"Choose among them with a pattern, such as '{own[0].parent}/NAME_*'."
        )
    return f"{own[0]}" + ("" if step is None else f"@{step}")


def _is_run(path: Path) -> bool:
    """A sweep stages its copies under hidden names."""
    files = (path / CONFIG_FILE, path / SUMMARY_FILE)
    return path.name != ".copying" and all(map(os.path.isfile, files))


def _finished_with(seed: object, runs: list[Path], step: int | None) -> list[Path]:
    """A run that was trained again only to keep more steps counts once."""
    found: dict[str, Path] = {}
    for run in runs:
        with suppress(CifarLabError, OSError, ValueError, KeyError, TypeError):  # it is damaged
            if (settings := read_settings(run))["seed"] != seed:
                continue
            summary = json.loads((run / SUMMARY_FILE).read_bytes())
            settings["trainer"] |= {"save_at_steps": None}
            made_of = json.dumps(
                [settings, summary.get("identity"), summary["data"]], sort_keys=True
            )
            has_step = source_path(f"{run}@{step}").is_file()
            if summary["status"] == "finished" and (made_of not in found or has_step):
                found[made_of] = run
    return list(found.values())
