"""What model.norm_batch costs: resnet20 in fp32 at batch 128, in alternating rounds.

python -m benchmarks.norm_batch [--rounds N] [--steps N] [overrides ...]
"""

import argparse
import statistics

from benchmarks.fresh import summary_of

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
        return summary_of(*BASE, *settings, *options.overrides)["images_per_second"]

    rounds = [(speed("null"), speed("64")) for _ in range(options.rounds)]
    ratios = [grouped / plain for plain, grouped in rounds]
    plain, grouped = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"In groups of 64, resnet20 trains {grouped:,.0f} images/s against {plain:,.0f}: "
        f"{statistics.median(ratios):.2f} as many ({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
