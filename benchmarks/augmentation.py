"""How many images a second each augmentation delivers, with no training.

python -m benchmarks.augmentation
"""

import statistics

import numpy as np
import torch

from benchmarks.recipe import seconds
from cifar_lab.config.compose import compose
from cifar_lab.data.augment import AugmentedEpoch
from cifar_lab.data.preparation import Normalization, Normalize
from cifar_lab.data.shapes import generate_shapes
from cifar_lab.training.tuning import keeping_freed_memory

EXTRAS = (
    "", "cutout=16", "brightness=0.2 contrast=0.2", "mixup=1", "cutmix=1", "policy=trivial",
    "policy=rand",
)  # fmt: skip
BATCH, COUNT = 128, 1280


def images_per_second(extra: str) -> float:
    config = compose(*(f"data.augment.{setting}" for setting in extra.split())).data
    split = generate_shapes(COUNT, 1).train
    tensors = (torch.from_numpy(split.images), torch.from_numpy(split.labels))
    normalize = Normalize(Normalization([0.5] * 3, [0.25] * 3))
    epoch = AugmentedEpoch(*tensors, normalize, config, np.arange(COUNT), seed=0, epoch=0)

    def one_pass() -> None:
        for start in range(0, COUNT, BATCH):
            epoch.examples(start, start + BATCH)

    return COUNT / statistics.median(seconds(one_pass, 3))


def main() -> None:
    print("| Crop, flip, normalisation, and | Images/s |\n|---|---|")
    with keeping_freed_memory():
        for extra in EXTRAS:
            print(f"| {f'`{extra}`' if extra else 'nothing'} | {images_per_second(extra):,.0f} |")


if __name__ == "__main__":
    main()
