"""How many images a second each augmentation delivers, with no training.

python -m benchmarks.augmentation
"""

import argparse
import statistics
import timeit

import numpy as np

from cifar_lab.config.hardware.host import keeping_freed_memory
from cifar_lab.config.loading.compose import compose
from cifar_lab.data.augment.epoch import AugmentedEpoch, StoredImages
from cifar_lab.data.augment.per_image import build_transforms
from cifar_lab.data.load import make_dataset
from cifar_lab.data.normalization import Normalization, Normalize
from cifar_lab.data.shapes import generate_shapes

EXTRAS = (
    "", "cutout=16", "brightness=0.2 contrast=0.2", "mixup=1", "cutmix=1", "policy=trivial",
    "policy=rand",
)  # fmt: skip
BATCH, COUNT = 128, 1280


def images_per_second(extra: str, passes: int) -> float:
    config = compose(*(f"data.augment.{setting}" for setting in extra.split())).data
    stored = StoredImages.of(make_dataset(generate_shapes(COUNT, 1), None), "train")
    normalize = Normalize(Normalization([0.5] * 3, [0.25] * 3))
    per_image = build_transforms(config.augment)
    epoch = AugmentedEpoch(stored, normalize, config, per_image, np.arange(COUNT), seed=0, epoch=0)

    def one_pass() -> None:
        for start in range(0, COUNT, BATCH):
            epoch.batch(start, start + BATCH)

    return COUNT / statistics.median(timeit.repeat(one_pass, repeat=passes, number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=9)
    passes = parser.parse_args().passes
    print("| Crop, flip, normalisation, and | Images/s |\n|---|---|")
    with keeping_freed_memory():
        for extra in EXTRAS:
            name = f"`{extra}`" if extra else "nothing"
            print(f"| {name} | {images_per_second(extra, passes):,.0f} |")


if __name__ == "__main__":
    main()
