"""Trials of a recipe with changes, scored on 5,000 held-out training images, never on the test set.

python -m benchmarks.trial fast90 ["LABEL: overrides ..." ...]

A trial takes as many steps as the recipe does on all 50,000 images. Accuracy on 5,000 images is
noisy, so two steadier figures are printed, each a mean over the images and their mirror images:
the one-view accuracy, and the loss at the best temperature, which label smoothing does not bias.
Then come the accuracy with the recipe's test-time augmentation, and the seconds of training.
"""

import argparse
import tempfile

import numpy as np
import torch
from torch.nn import functional

from cifar_lab import console
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import compose
from cifar_lab.config.plan import make_plan
from cifar_lab.data.load import load_dataset
from cifar_lab.data.splits import stratified
from cifar_lab.inference.on_device import ModelOnDevice
from cifar_lab.runs import load_run
from cifar_lab.runs.model import load_model
from cifar_lab.training.run import run


def trial(overrides: list[str], count: int) -> tuple[float, float, float, float]:
    """The accuracy, the loss and the accuracy with TTA on `count` held-out images, and the time."""
    recipe = compose(*overrides)
    train = load_dataset(recipe.data).train
    steps = make_plan(recipe, resolve_hardware(recipe.trainer), len(train), 0, 1).steps
    config = compose(
        *overrides,
        f"data.val_size={count}",
        "trainer.max_epochs=-1",
        f"trainer.max_steps={steps}",
        "trainer.limit_val_batches=0",
        "trainer.limit_test_batches=0",
    )
    with tempfile.TemporaryDirectory() as folder, console.muted():
        run(config, folder)
        model = ModelOnDevice(load_model(folder))
        seconds = load_run(folder).summary["train_seconds"]

    held_out = stratified(train.labels, count)
    images, labels = train.images[held_out], torch.from_numpy(train.labels[held_out])
    both, labels = np.concatenate([images, images[:, :, ::-1]]), labels.repeat(2)

    def logits_of(images: np.ndarray, views: str) -> torch.Tensor:
        model.views = views
        parts = np.array_split(images, 20)
        return torch.from_numpy(np.concatenate([model.logits(part) for part in parts]))

    def accuracy(logits: torch.Tensor) -> float:
        return (logits.argmax(1) == labels[: len(logits)]).double().mean().item()

    plain = logits_of(both, "none")
    loss = min(functional.cross_entropy(plain * s, labels).item() for s in np.arange(0.6, 3, 0.05))
    return accuracy(plain), loss, accuracy(logits_of(images, recipe.evaluation.tta)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("changes", nargs="*", default=["None: "], help="a trial for each")
    parser.add_argument("--held-out", type=int, default=5000)
    options = parser.parse_intermixed_args()
    print(
        "| Change | Overrides | Accuracy | Loss | With TTA | Seconds |\n|---|---|---|---|---|---|"
    )
    for change in options.changes:
        label, _, words = change.rpartition(": ")
        overrides = [f"+experiment={options.experiment}", "seed=100", *words.split()]
        accuracy, loss, augmented, seconds = trial(overrides, options.held_out)
        figures = f"{accuracy:.2%} | {loss:.3f} | {augmented:.2%} | {seconds:.0f}"
        print(f"| {label} | {words and f'`{words}`'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
