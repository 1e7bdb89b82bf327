"""What model.norm_batch costs: resnet20 in fp32 at batch 128, in alternating rounds.

python -m benchmarks.norm_batch [--rounds N] [--steps N] [overrides ...]
"""

import argparse
import statistics

from benchmarks.fresh import speed_of
from benchmarks.rounds import ratio, take_turns

BASE = (
    "model=resnet20", "optimizer=sgd", "trainer.precision=32", "data.val_size=0",
    "trainer.limit_test_batches=0",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    def speed(group: str) -> float:
        settings = (f"model.norm_batch={group}", f"trainer.max_steps={options.steps}")
        return speed_of(*BASE, *settings, *options.overrides)

    plain, grouped = take_turns(("null", "64"), speed, options.rounds).values()
    print(
        f"In groups of 64, resnet20 trains {statistics.median(grouped):,.0f} images/s against "
        f"{statistics.median(plain):,.0f}, a ratio of {ratio(grouped, plain)}."
    )


if __name__ == "__main__":
    main()
