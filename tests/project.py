"""A user's folder, with a loss and a network whose helpers have helpers."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.sweeps.launchers import record_failure, run_job

FILES = {
    "idea.py": """
from torch.nn import functional
from tools.scales import scale


def loss(logits, targets, table=None):
    return functional.cross_entropy(logits * scale(), targets)


if __name__ == "__main__":
    import passwords
""",
    "net.py": """
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3 * 32 * 32, num_classes)

    def forward(self, images):
        from gain import GAIN

        return self.head(images.flatten(1)) * GAIN
""",
    "tools/scales.py": "def scale():\n    from .numbers import ONE\n\n    return ONE\n",
    "tools/numbers.py": "ONE = 1.0\n",
    "gain.py": "GAIN = 0.25\n",
    "passwords.py": "SECRET = 1\n",
}
LOSS, NET = "loss._target_=idea.loss", "model._target_=net.Net"


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def forget_modules():
    """As in another process."""
    for name in [n for n in sys.modules if n.split(".")[0] in ("idea", "net", "tools", "gain")]:
        del sys.modules[name]


def enter(folder, monkeypatch):
    """As `python -m` does, put the working folder on the path."""
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    forget_modules()
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    yield enter(tmp_path / "project", monkeypatch)
    forget_modules()


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    """For a sweep whose processes are beside the point."""

    def run_here(jobs, *_):
        failed = []
        for job in jobs:
            try:
                run_job(StopRequest(), job, quiet=True)
            except CifarLabError as error:
                record_failure(job, error)
                failed.append(job)
        return failed

    monkeypatch.setattr("cifar_lab.sweeps.driver.run_locally", run_here)


def write_photos(root, classes="abc", seed=0):
    shutil.rmtree(root, ignore_errors=True)
    for name in classes:
        (folder := Path(root, name)).mkdir(parents=True)
        noise = np.random.RandomState([seed, ord(name)])
        for number in range(12):
            pixels = noise.randint(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
