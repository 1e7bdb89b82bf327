"""The seconds from the demo's command to its first step, against an earlier commit's.

python -m benchmarks.start [--commit c039d8f] [--rounds 5] [overrides ...]

The two take turns in fresh processes, after a turn each that fills the caches of bytecode and
kernels. A ratio is the median of the rounds' ratios.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.fresh import CHECKOUT, unpacked
from benchmarks.rounds import ratio, take_turns


def seconds_to_first_step(source: Path, overrides: Sequence[str]) -> float:
    """Until metrics.csv has its first row, so that both commits are watched from outside."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        settings = ["+experiment=demo", "trainer.log_every_n_steps=1", f"hydra.run.dir={folder}"]
        command = [sys.executable, "-m", "cifar_lab.train", *settings, *overrides]
        metrics, started = Path(folder, "metrics.csv"), time.perf_counter()
        with subprocess.Popen(command, cwd=source, env=env, stdout=subprocess.DEVNULL) as process:
            while not (metrics.exists() and metrics.read_bytes().count(b"\n") > 1):
                if process.poll():
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.01)
            seconds = time.perf_counter() - started
            process.kill()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="c039d8f", help="default: the second release")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    def measure(source: Path) -> float:
        return seconds_to_first_step(source, options.overrides)

    with unpacked(options.commit) as earlier:
        take_turns((earlier, CHECKOUT), measure, rounds=1)
        then, now = take_turns((earlier, CHECKOUT), measure, options.rounds).values()
    medians = " | ".join(f"{statistics.median(seconds):.2f} s" for seconds in (then, now))
    print(f"| `{options.commit}` | This checkout | Ratio |\n|---|---|---|")
    print(f"| {medians} | {ratio(now, then)} |")


if __name__ == "__main__":
    main()
