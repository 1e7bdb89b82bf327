"""A multirun's overrides, divided into those that are fixed and those that vary."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep

from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.overrides import key_of, parse, tidy
from cifar_lab.errors import CifarLabError

MAX_JOBS = 10_000
"""Every job is composed before the first starts, and so many take about half an hour."""


@dataclass(frozen=True)
class Space:
    loader: ConfigLoader
    fixed: list[str]
    varied: dict[str, Override]

    @classmethod
    def of(cls, loader: ConfigLoader, overrides: Sequence[str]) -> "Space":
        """A later override replaces an earlier one of the same key."""
        fixed, varied = [], {}
        for key, override in {key_of(override): override for override in overrides}.items():
            parsed = parse(tidy(override, loader.choices_of, sweeping=True))
            if parsed.is_sweep_override():
                varied[key] = parsed
            else:
                fixed.append(override)
        return cls(loader, fixed, varied)

    @property
    def has_intervals(self) -> bool:
        return any(override.is_interval_sweep() for override in self.varied.values())

    def arms(self, searched: Container[str]) -> list[dict[str, str]]:
        """In a search, the combinations of those lists which are compared, and not `searched`."""
        lists = {
            key: override
            for key, override in self.varied.items()
            if key not in searched and not isinstance(override.value(), IntervalSweep | RangeSweep)
        }
        return list(replace(self, varied=lists).grid())

    def values(self, key: str) -> list[str]:
        sweep = self.varied[key].value()
        if isinstance(sweep, Glob):
            values = [
                choice
                for choice in self.loader.choices_of(key)
                if any(fnmatchcase(choice, pattern) for pattern in sweep.include)
                and not any(fnmatchcase(choice, pattern) for pattern in sweep.exclude)
            ]
        else:
            if isinstance(sweep, RangeSweep):  # before Hydra spells it out
                _check_range(key, sweep.start, sweep.stop, sweep.step)
            values = list(self.varied[key].sweep_string_iterator())
        if not values:
            raise CifarLabError(f"The sweep over {key} has no values. Give it at least one.")
        return values

    def grid(self) -> Iterator[dict[str, str]]:
        axes = list(map(self.values, self.varied))
        _check_size(math.prod(map(len, axes)), list(self.varied))
        for values in itertools.product(*axes):
            yield dict(zip(self.varied, values, strict=True))


def _check_range(key: str, start: Any, stop: Any, step: float) -> None:
    if step == 0:
        raise CifarLabError(f"The range of {key} has a step of 0. Give it another.")
    _check_size((stop - start) / step, [key])


def _check_size(jobs: float, keys: list[str]) -> None:
    if not jobs <= MAX_JOBS:  # a range may end at NaN
        raise CifarLabError(
            f"The sweep over {', '.join(keys)} has {jobs:,.0f} jobs, and the limit is "
            f"{MAX_JOBS:,}. Run it in parts with one hydra.sweep.dir, or search an interval(a,b)."
        )
