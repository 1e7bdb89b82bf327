"""Each benchmark runs for a moment, so that none can rot. `make smoke` runs these."""

import os
import shlex

import pytest

from tests.helpers import ROOT, command

SMALL = "data=shapes data.train_size=400 data.test_size=20"
NARROW = "model.depth=10 model.width=1 data.batch_size=8"
BRIEF = f"{SMALL} trainer.max_epochs=1 data.batch_size=100"
MOMENTS = {
    "audit": (f"{BRIEF} data.subset=300", "Of the first"),
    "augmentation": ("--passes 1", "policy=rand"),
    "checking": (f"--commit HEAD --jobs 2 --rounds 1 {SMALL}", "| 2 |"),
    "forecast": (f"default --set {BRIEF}", "| default |"),
    "gpu_check": (
        f"--accelerator cpu --tests adamw --steps 1 --report {os.devnull} {NARROW} "
        f"--recipes gpu94 --set {BRIEF} data.batch_size=50 model.widths=[8,8,8]",
        "Tests: 1 passed, 0 failed",
    ),
    "kernels": ("--rounds 1 --models fast90 --batch 8", "fast90"),
    "ladder": (
        f"--recipes sprint90 --rounds 1 --seconds 0 --peer-batch 2 --set {BRIEF} "
        "data.batch_size=8 data.augment.resolutions=[32] data.hard_examples.passes=1",
        "| The peer, in ",
    ),
    "loading": ("--commit HEAD --rounds 1 --images 600", "One .npz"),
    "memory": (f"--steps 1 --test-batches 1 --rows 2 {SMALL} {NARROW}", "checkpointing"),
    "methods": (f"forgetting {BRIEF} data.augment.resolutions=[16]", "kept.csv"),
    "norm_batch": (f"--rounds 1 --steps 1 {SMALL}", "In groups of 64"),
    "overhead": ("--jobs 1 --runs 2 --test-images 20", "Added by the sweep"),
    "photos": (f"--seeds 0 --set {BRIEF} data.test_size=1100", "From scratch"),
    "recipe": (f"sprint90 fast90@HEAD --set {BRIEF}", "| fast90@HEAD | 0 |"),
    "release": (f"--commit HEAD --rounds 1 --recipes fast90 -- {BRIEF}", "fast90"),
    "results": ("--help", "sprint90"),  # test_results.py runs an entry of its own
    "scaling": (f"--rounds 1 --steps 2 {SMALL} data.batch_size=4", "Hogwild"),
    "seeds": (
        f"--seeds 2 --steps 2 {SMALL} data.val_size=0 model=resmlp model.width=8 model.depth=1",
        "gives the same weights",
    ),
    "soak": ("--kills 1", "Survived 1 kills"),
    "speed": (f"--rounds 1 --models simple_cnn -- {SMALL} data.train_size=3000", "simple_cnn"),
    "start": ("--commit HEAD --rounds 1", "This checkout"),
    "stopping": ("--sweeps 100", "| Without | Known |"),
    "trial": (f"fast90 --held-out 40 'Brief: {BRIEF}'", "| Brief |"),
}


def test_every_benchmark_has_its_moment():
    files = (ROOT / "benchmarks").glob("*.py")
    assert {file.stem for file in files if "__main__" in file.read_text()} == MOMENTS.keys()


@pytest.mark.smoke
@pytest.mark.parametrize("name", MOMENTS)
def test_a_benchmark_runs(tmp_path, name):
    if (
        name in ("checking", "loading", "recipe", "release", "start")
        and not (ROOT / ".git").exists()
    ):
        pytest.skip("needs a git checkout")
    arguments, words = MOMENTS[name]
    done = command(
        f"benchmarks.{name}",
        *shlex.split(arguments),
        env={"CIFAR_LAB_CACHE": str(tmp_path)},
        fresh=True,
    )
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
