"""Two one-thread processes against one two-thread process, on layer10_cnn at batch 128.

python -m benchmarks.scaling [--rounds N] [--steps N] [overrides ...]
"""

import argparse
import statistics

from benchmarks.fresh import speed_of
from benchmarks.rounds import ratio, take_turns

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
    last = (f"trainer.max_steps={options.steps}", *options.overrides)
    rates = take_turns(
        CONTENDERS, lambda name: speed_of(*BASE, *CONTENDERS[name], *last), options.rounds
    )
    print("| Processes | Images/s | To one process |\n|---|---|---|")
    for name, values in rates.items():
        relative = ratio(values, rates["one process, 2 threads"])
        print(f"| {name} | {statistics.median(values):.1f} | {relative} |")


if __name__ == "__main__":
    main()
