"""How far a sweep has come, in its check and in its jobs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from cifar_lab import console
from cifar_lab.text import format_seconds, plural

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
SECONDS_BETWEEN_LINES = 5.0


def check_each(
    check: Callable[[_Item], _Result], items: Sequence[_Item], noun: str
) -> list[_Result]:
    """Map under a bar; in a file or a pipe, with a line now and then."""
    console.say(f"Checking {plural(len(items), noun)}.")
    began = said = time.monotonic()
    results = []
    with console.progress_bar(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task(noun, total=len(items))
        for done, item in enumerate(items, 1):
            results.append(check(item))
            bar.advance(task)
            now = time.monotonic()
            if bar.disable and done < len(items) and now - said >= SECONDS_BETWEEN_LINES:
                said, left = now, format_seconds((now - began) / done * (len(items) - done))
                console.say(f"Checked {done:,} of {len(items):,}, about {left} left.")
    return results


@dataclass
class SweepProgress:
    """The time left supposes that the remaining jobs take as long as the finished ones did."""

    total: int
    at_once: int
    done: int = 0
    """Starts at the number that an earlier command finished."""
    failed: int = 0
    _durations: list[float] = field(default_factory=list)
    _began: float = field(default_factory=time.monotonic)

    def job_ended(self, seconds: float, failed: bool) -> None:
        self.done += 1
        if failed:  # mostly at once, which says nothing about the others
            self.failed += 1
        else:
            self._durations.append(seconds)
        parts = [f"{self.done:,} of {plural(self.total, 'job')} done"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        parts.append(f"{format_seconds(time.monotonic() - self._began)} so far")
        if (left := self.total - self.done) and self._durations:
            each = sum(self._durations) / len(self._durations)
            parts.append(f"about {format_seconds(each * left / min(left, self.at_once))} left")
        console.say(f"Sweep: {', '.join(parts)}.", style="bold")
