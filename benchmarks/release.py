"""This checkout's training speed against an earlier commit's, at the same settings.

python -m benchmarks.release [--commit 71f279e] [--recipes default fast90 ...] [overrides ...]

The commit is unpacked with `git archive`. The two take turns in fresh processes, in an order that
is reversed every round, and a ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.fresh import CHECKOUT, speed_of, unpacked
from benchmarks.rounds import ratio, take_turns

# Each is cut to some seconds of training, with its schedule and its resolutions squeezed to fit.
RECIPES = {
    "default": ("trainer.max_steps=250",),
    "resnet20": ("+experiment=resnet20", "trainer.max_steps=80"),
    "fast90": ("+experiment=fast90", "trainer.max_steps=210"),
    "sprint90": ("+experiment=sprint90", "model.widths=[32,96,192]", "trainer.max_steps=330"),
    "wrn": ("model=wrn", "data.batch_size=16", "trainer.max_steps=6"),
}
UNSCORED = ("trainer.limit_val_batches=0", "trainer.limit_test_batches=0")


def measure(sources: Sequence[Path], overrides: Sequence[str], rounds: int) -> list[list[float]]:
    for source in sources:  # builds the kernels, for every resolution
        speed_of(*overrides, "trainer.max_steps=6", source=source)
    return [*take_turns(sources, lambda at: speed_of(*overrides, source=at), rounds).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="71f279e", help="default: the first release")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    print(f"| Recipe | `{options.commit}` | This checkout | Ratio |\n|---|---|---|---|")
    with unpacked(options.commit) as earlier:
        for recipe in options.recipes:
            overrides = (*RECIPES[recipe], *UNSCORED, *options.overrides)
            then, now = measure((earlier, CHECKOUT), overrides, options.rounds)
            medians = " | ".join(f"{statistics.median(values):,.1f}" for values in (then, now))
            print(f"| `{recipe}` | {medians} | {ratio(now, then)} |", flush=True)


if __name__ == "__main__":
    main()
