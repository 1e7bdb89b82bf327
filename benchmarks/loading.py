"""The time and the peak memory of loading many images, against an earlier commit's time.

python -m benchmarks.loading [--images N] [--commit c039d8f] [--rounds 3]

The two take turns in fresh processes, each with an empty cache. A ratio of times is the median of
the rounds' ratios, and the peak is the highest of this checkout's.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.fresh import CHECKOUT, unpacked
from benchmarks.rounds import ratio, take_turns

# Both commits run this, so it uses public names alone, and asks Linux for the peak.
_LOAD = """
import sys, time
from cifar_lab import ImageDataModule
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
data = ImageDataModule("folder", sys.argv[1])
before, started = peak(), time.perf_counter()
data.normalization, data.selection
print(time.perf_counter() - started, peak() - before, data.dataset.nbytes)
"""


def write_layouts(folder: Path, count: int) -> dict[str, Path]:
    random = np.random.default_rng(0)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    rows = random.integers(0, 256, (count, 3072), np.uint8)
    labels = random.integers(0, 10, count)
    (batches := folder / "batches").mkdir()
    for name, own in zip(names, np.array_split(np.arange(count), 6), strict=True):
        content = {b"data": rows[own], b"labels": labels[own].tolist()}
        (batches / name).write_bytes(pickle.dumps(content, 4))
    with tarfile.open(folder / "cifar.tar", "w") as archive:
        archive.add(batches, "batches")
    np.savez(folder / "data.npz", images=rows.reshape(-1, 3, 32, 32), labels=labels)
    return {
        "Python batches": batches,
        "The same in an archive": folder / "cifar.tar",
        "One .npz, channels first, with no split": folder / "data.npz",
    }


def compared(data: Path, earlier: Path, rounds: int) -> str:
    """A row's cells. `earlier` is a folder with another copy of cifar_lab."""
    memory: list[tuple[float, float]] = []

    def measure(source: Path) -> float:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"CIFAR_LAB_CACHE": cache, "PYTHONPATH": str(source)}
            command = [sys.executable, "-c", _LOAD, str(data)]
            seconds, peak, pixels = map(
                float, subprocess.check_output(command, cwd=source, env=env).split()
            )
        if source == CHECKOUT:
            memory.append((peak, pixels))
        return seconds

    then, now = take_turns((earlier, CHECKOUT), measure, rounds).values()
    peak, pixels = max(memory)
    times = " | ".join(f"{statistics.median(seconds):.1f} s" for seconds in (then, now))
    return f"{times} | {ratio(now, then)} | {peak / 1e9:.2f} GB | {peak / pixels:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600_000)
    parser.add_argument("--commit", default="c039d8f", help="default: the second release")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        f"| {options.images:,} images as | `{options.commit}` | This checkout | Ratio "
        "| Peak beside torch's own | Over the pixels |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder, unpacked(options.commit) as earlier:
        for name, path in write_layouts(Path(folder), options.images).items():
            print(f"| {name} | {compared(path, earlier, options.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
