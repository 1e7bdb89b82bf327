"""Trials of a recipe with changes, scored on 5,000 held-out training images, never on the test set.

python -m benchmarks.trial fast90 ["LABEL: overrides ..." ...]

A trial takes as many steps as the recipe does on all 50,000 images. Accuracy on 5,000 images is
noisy, so two steadier figures are printed, each a mean over the images and their mirror images:
the one-view accuracy, and the loss at the best temperature, which label smoothing does not bias.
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
from cifar_lab.runs.model import load_model
from cifar_lab.training.run import run


def trial(overrides: list[str], count: int) -> tuple[float, float]:
    """The accuracy and the loss on `count` held-out images."""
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

    held_out = stratified(train.labels, count)
    images, labels = train.images[held_out], torch.from_numpy(train.labels[held_out])
    accuracies, losses = [], []
    for view in (images, images[:, :, ::-1].copy()):
        logits = torch.from_numpy(
            np.concatenate([model.logits(part) for part in np.array_split(view, 20)])
        )
        accuracies.append((logits.argmax(1) == labels).double().mean().item())
        scales = np.arange(0.6, 3, 0.05)
        losses.append(min(functional.cross_entropy(logits * s, labels).item() for s in scales))
    return float(np.mean(accuracies)), float(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("changes", nargs="*", default=["None: "], help="a trial for each")
    parser.add_argument("--held-out", type=int, default=5000)
    options = parser.parse_intermixed_args()
    print("| Change | Overrides | Accuracy | Loss |\n|---|---|---|---|")
    for change in options.changes:
        label, _, words = change.rpartition(": ")
        overrides = [f"+experiment={options.experiment}", "seed=100", *words.split()]
        accuracy, loss = trial(overrides, options.held_out)
        print(f"| {label} | {words and f'`{words}`'} | {accuracy:.2%} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
