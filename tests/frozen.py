"""The inputs of the runs in tests/fixtures that are of format 2."""

import numpy as np
from PIL import Image

LOSS = """from torch.nn import functional


def smoothed(logits, targets):
    return functional.cross_entropy(logits, targets, label_smoothing=0.1)
"""
RECIPE = (
    "data=folder", "data.batch_size=16", "model=resmlp", "model.width=4", "model.depth=1",
    "optimizer=sgd", "optimizer.lr=0.01", "trainer.max_epochs=2", "trainer.accelerator=cpu",
    "trainer.precision=32", "trainer.log_every_n_steps=1",
)  # fmt: skip
SWEEP = (*RECIPE, "data.folds=2", "data.fold=0,1")


def write_photos(root):
    """Twelve classes that are named by numbers, in two sizes, with a copy in each class."""
    noise = np.random.RandomState(0)
    for label in range(12):
        (folder := root / str(label)).mkdir(parents=True)
        for number in range(9):
            pixels = noise.randint(0, 100, (32, 32 + 16 * (number % 2), 3)) + 12 * label
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        (folder / "copy.png").write_bytes((folder / "0.png").read_bytes())
    return root
