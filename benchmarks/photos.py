"""The data page's example: a fast90 run, fine-tuned on 300 images, against training from scratch.

python -m benchmarks.photos [--run RUN_DIR] [--seeds 0 1 2]

The photos are 100 of CIFAR-10's test images of each of three classes, which fast90 has not trained
on. Those classes' other test images are then scored too, since 60 images say little.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from cifar_lab import compose, console, fit
from cifar_lab.data.load import load_dataset
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.runs import load_run

CLASSES, EACH = (3, 5, 7), 100
TUNING = ("data=folder", "data.batch_size=24", "trainer.max_epochs=10")


def write_photos(folder: Path, overrides: list[str]) -> None:
    dataset = load_dataset(compose(*overrides).data)
    for label in CLASSES:
        for number, row in enumerate(np.flatnonzero(dataset.test.labels == label)):
            path = folder / ("photos" if number < EACH else "others") / dataset.classes[label]
            path.mkdir(parents=True, exist_ok=True)
            Image.fromarray(dataset.test.images[row]).save(path / f"{number}.png")


def scores(folder: Path, *overrides: str) -> tuple[float, float]:
    """On the held-out photos, and on the other images."""
    with tempfile.TemporaryDirectory() as place:
        fit(*TUNING, f"data.root={folder}/photos", *overrides, f"hydra.run.dir={place}")
        done = load_run(place)
        others = evaluate(done.load_model(), str(folder / "others"), "none")
        return done.summary["test_accuracy"], float(others.correct.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="a finished fast90 run; by default one is trained")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="*", default=[], help="overrides for fast90 and its data")
    options = parser.parse_args()
    print("| Start | Held-out photos | The other images | Range over seeds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, console.muted():
        write_photos(folder := Path(name), options.set)
        if not (source := options.run):
            fit("+experiment=fast90", *options.set, f"hydra.run.dir={(source := folder / 'run')}")
        starts = {
            "`init_from=RUN_DIR`": f"init_from={source}",
            "From scratch, the default network": "init_from=null",
            "From scratch, `+experiment=fast90`": "+experiment=fast90",
        }
        for title, start in starts.items():
            held_out, others = zip(
                *(scores(folder, start, f"seed={s}") for s in options.seeds), strict=True
            )
            print(
                f"| {title} | {statistics.fmean(held_out):.1%} | {statistics.fmean(others):.1%} "
                f"| {min(others):.1%} to {max(others):.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
