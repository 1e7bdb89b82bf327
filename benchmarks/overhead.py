"""What a sweep adds to its jobs, and how long a report on many runs takes.

python -m benchmarks.overhead [--jobs N] [--runs N] [--test-images N]

A job's own time is the `total_seconds` of its summary. All else counts against the sweep: its
check, the imports, and starting each process. The reports read copies of one run, which has as
many test predictions as a run on CIFAR-10.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from cifar_lab.runs.analysis.table import load_runs

TINY = (
    "data=shapes", "data.train_size=600", "data.batch_size=20", "model=resmlp", "model.width=16",
    "model.depth=2", "trainer.accelerator=cpu", "trainer.threads=1",
)  # fmt: skip


def timed(module: str, *arguments: str | Path) -> tuple[float, float]:
    """The seconds to a command's first line, and to its end."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        lines = [time.perf_counter() - began for _ in process.stdout or ()]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return lines[0], time.perf_counter() - began


def copy_run(source: Path, folder: Path, runs: int, seeds: int) -> None:
    """As a sweep over the learning rate would leave them."""
    config = yaml.safe_load((source / "config.yaml").read_bytes())
    summary = json.loads((source / "summary.json").read_bytes())
    for number in range(runs):
        path = folder / str(number)
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.ckpt", "*.png"))
        config["seed"], config["optimizer"]["lr"] = number % seeds, (1 + number // seeds) / 1000
        (path / "config.yaml").write_text(yaml.safe_dump(config))
        accuracy = 0.9 + number**2 % 13 / 1000  # with noise, or the statistics would have no work
        (path / "summary.json").write_text(json.dumps(summary | {"test_accuracy": accuracy}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--test-images", type=int, default=10_000)
    options = parser.parse_args()
    print("| Measure | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        grid = (f"seed=range({options.jobs})", "data.test_size=100", f"hydra.sweep.dir={folder}")
        first, whole = timed("cifar_lab.train", "-m", *TINY, *grid, "sweep.reuse=false")
        jobs = load_runs(folder)
        added = (whole - jobs["total_seconds"].sum()) / len(jobs)
        print(f"| To the first line of a sweep of {len(jobs)} jobs | {first:.1f} |")
        print(f"| Added by the sweep to each job | {added:.1f} |", flush=True)
        scored = (f"data.test_size={options.test_images}", f"hydra.run.dir={folder / 'run'}")
        timed("cifar_lab.train", *TINY, *scored)
        for seeds in (5, 1):
            copies, groups = folder / f"copies-{seeds}", -(-options.runs // seeds)
            copy_run(folder / "run", copies, options.runs, seeds)
            seconds = timed("cifar_lab.report", copies, "--html", folder / "report.html")[1]
            print(f"| `report --html` on {options.runs} runs in {groups} groups | {seconds:.1f} |")


if __name__ == "__main__":
    main()
