"""Two one-thread processes against one two-thread process, on layer10_cnn at batch 128.

python -m benchmarks.scaling [--rounds N] [--steps N] [overrides ...]
"""

import argparse
import statistics

from benchmarks.fresh import summary_of
from benchmarks.speed import ratio

BASE = (
    "model=layer10_cnn", "data.val_size=0", "trainer.limit_test_batches=0",
    "trainer.accelerator=cpu",
)  # fmt: skip
TWO = ("trainer.devices=2", "trainer.threads=1")
CONTENDERS = {
    "2 ddp ranks": (*TWO, "trainer.strategy=ddp"),
    "one process, 2 threads": ("trainer.threads=2",),
    "2 Hogwild workers": (*TWO, "trainer.strategy=cpu-multiprocess"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for number in range(options.rounds):
        for name in list(CONTENDERS)[:: -1 if number % 2 else 1]:
            steps = f"trainer.max_steps={options.steps}"
            summary = summary_of(*BASE, *CONTENDERS[name], steps, *options.overrides)
            rates[name].append(summary["images_per_second"])
    print("| Processes | Images/s | To one process |\n|---|---|---|")
    for name, values in rates.items():
        relative = ratio(values, rates["one process, 2 threads"])
        print(f"| {name} | {statistics.median(values):.1f} | {relative} |")


if __name__ == "__main__":
    main()
