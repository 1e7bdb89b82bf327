"""How long a sweep takes to find that all its jobs have finished, here and at an earlier commit.

python -m benchmarks.checking [--commit c039d8f] [--jobs 100] [overrides ...]

Each side trains its own jobs for one step, with a loss from a file of the user's. The two then
take turns at repeating their sweep in fresh processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fresh import CHECKOUT, unpacked
from benchmarks.rounds import take_turns

JOB = (
    "model=resmlp", "model.width=4", "model.depth=1", "loss._target_=idea.loss",
    "trainer.max_steps=1", "trainer.limit_val_batches=1", "trainer.limit_test_batches=1",
    "sweep.jobs=2",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="c039d8f")
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with unpacked(options.commit) as earlier, tempfile.TemporaryDirectory() as folder:
        Path(folder, "idea.py").write_text("from torch.nn import CrossEntropyLoss as loss\n")

        def sweep(source: Path) -> float:
            grid = (f"seed=range({options.jobs})", f"hydra.sweep.dir={source.name}")
            command = [sys.executable, "-m", "cifar_lab.train", "-m", *JOB, *grid]
            env, began = os.environ | {"PYTHONPATH": str(source)}, time.perf_counter()
            said = subprocess.check_output([*command, *options.overrides], cwd=folder, env=env)
            skipped.append(f"Skipping {options.jobs} finished".encode() in said)
            return time.perf_counter() - began

        skipped: list[bool] = []
        for source in (earlier, CHECKOUT):
            sweep(source)
        times = take_turns((earlier, CHECKOUT), sweep, options.rounds)
    if not all(skipped[2:]):
        sys.exit("A repeated sweep did not skip all its jobs.")
    then, now = map(statistics.median, times.values())
    print(f"| Finished jobs | `{options.commit}` | This checkout | Added |\n|---|---|---|---|")
    print(f"| {options.jobs} | {then:.1f} s | {now:.1f} s | {now - then:+.1f} s |")


if __name__ == "__main__":
    main()
