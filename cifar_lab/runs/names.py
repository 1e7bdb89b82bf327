"""What to call a run that was given no name."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import yaml

from cifar_lab.config.choices import CONF_DIR
from cifar_lab.config.settings import flatten, saved_settings, spell
from cifar_lab.runs.identity import matters

_MOST_OVERRIDES = 3


def name_of_run(config: Mapping[str, Any]) -> str:
    """Its own name; for a run from before names, that of its experiment; or else its model's."""
    name = config["name"] if "name" in config else _nearest_experiment(_spelled(config))
    return str(config["model"]["name"] if name is None else name)


def _nearest_experiment(settings: dict[str, str]) -> str | None:
    """The built-in experiment from which the fewest overrides, and only a few, give the run."""

    def overrides(start: dict[str, str]) -> int:
        # What the run lacks did not exist yet.
        return sum(start.get(key) != value for key, value in settings.items())

    # Composing is slow, so only those are tried whose own file mostly agrees with the run.
    likely = [
        name
        for name, own in _experiment_files().items()
        if sum(settings.get(key, value) != value for key, value in own.items())
        <= min(_MOST_OVERRIDES, len(own) / 2)
    ]
    if not likely:
        return None
    nearest = min([None, *likely], key=lambda name: overrides(_composed(name)))
    return nearest if overrides(_composed(nearest)) <= _MOST_OVERRIDES else None


@cache
def _experiment_files() -> dict[str, dict[str, str]]:
    files = sorted((CONF_DIR / "experiment").glob("*.yaml"))
    return {file.stem: _spelled(yaml.safe_load(file.read_bytes())) for file in files}


@cache
def _composed(experiment: str | None) -> dict[str, str]:
    from cifar_lab.config.compose import compose

    return _spelled(saved_settings(compose(*[f"+experiment={experiment}"] if experiment else [])))


def _spelled(settings: Mapping[str, Any]) -> dict[str, str]:
    flat = flatten(settings)
    return {k: spell(flat[k]) for k in flat if matters(k) and k not in ("defaults", "seed")}
