"""The time and the peak memory of loading many images, each layout in a process of its own.

python -m benchmarks.loading [--images N]
"""

import argparse
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

_LOAD = """
import sys, time
from cifar_lab import ImageDataModule
from cifar_lab.config.hardware.accelerators import CPU
data = ImageDataModule("folder", sys.argv[1])
before, started = CPU.peak_memory(()), time.perf_counter()
data.normalization, data.selection
print(time.perf_counter() - started, CPU.peak_memory(()) - before, data.dataset.nbytes)
"""


def write_layouts(folder: Path, count: int) -> dict[str, Path]:
    random, names = (
        np.random.default_rng(0),
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
    )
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600_000)
    count = parser.parse_args().images
    print(f"| {count:,} images as | Seconds | Pixels | Peak beside torch's own | Ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, path in write_layouts(Path(folder), count).items():
            command = [sys.executable, "-c", _LOAD, str(path)]
            printed = subprocess.check_output(command, env=os.environ | {"CIFAR_LAB_CACHE": folder})
            seconds, peak, pixels = map(float, printed.split())
            print(
                f"| {name} | {seconds:.0f} | {pixels / 1e9:.2f} GB "
                f"| {peak / 1e9:.2f} GB | {peak / pixels:.2f} |"
            )


if __name__ == "__main__":
    main()
