"""Speeds in alternating rounds, since a shared machine's drifts from minute to minute."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Contender = TypeVar("Contender", bound=Hashable)


def take_turns(
    contenders: Iterable[Contender], measure: Callable[[Contender], float], rounds: int
) -> dict[Contender, list[float]]:
    """The order is reversed every round."""
    speeds: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for number in range(rounds):
        for contender in reversed(speeds) if number % 2 else speeds:
            speeds[contender].append(measure(contender))
    return speeds


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, with their range."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
