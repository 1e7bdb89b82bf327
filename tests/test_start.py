"""What a run spares itself on the way to its first step, and that nobody misses it."""

import shutil
import subprocess
import sys

from cifar_lab import compose
from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading import hydra_internals
from cifar_lab.config.loading.compose import ConfigLoader
from tests.helpers import MLP, ROOT, TINY

PLAIN_RUN = """
import sys
from cifar_lab.train import main
assert "torch" not in sys.modules  # or --help and every typo would wait for it
main()
print("loaded", {"pandas", "scipy", "torchvision", "torchmetrics.functional"} & set(sys.modules))

from lightning.pytorch.core.module import Metric
from torchmetrics.classification import MulticlassAccuracy
import torch, torchmetrics
assert issubclass(MulticlassAccuracy, Metric) and torchmetrics.Metric is Metric
assert torchmetrics.utilities.dim_zero_sum(torch.ones(2)) == 2
assert "Accuracy" in dir(torchmetrics) and torchmetrics.__version__
"""


def test_a_plain_run_loads_no_library_that_it_can_spare_and_torchmetrics_comes_whole_later(
    tmp_path,
):
    arguments = [sys.executable, "-c", PLAIN_RUN, *TINY, *MLP, f"hydra.run.dir={tmp_path}"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("loaded set()\n")


def test_a_composition_owes_nothing_to_an_earlier_one(tmp_path, monkeypatch):
    before = compose("model=wrn")
    assert compose("model=wrn", "model.more.depth=3", "seed=9") != before
    assert compose("model=wrn") == before
    monkeypatch.chdir(tmp_path)
    where = "hydra.run.dir='${hydra.runtime.cwd}/${hydra.job.override_dirname}'"
    path = ConfigLoader().compose(["model=wrn", "seed=4", where]).run_dir.path
    assert path == tmp_path / "++seed=4,model=wrn"


def test_an_edited_file_is_read_again_whether_it_is_ours_or_the_users(tmp_path, monkeypatch):
    ours, users = shutil.copytree(CONF_DIR, tmp_path / "conf"), tmp_path / "mine"
    monkeypatch.setattr(hydra_internals, "CONF_DIR", ours)
    monkeypatch.setattr(hydra_internals, "_BUILT_IN", f"file://{ours}")
    (users / "experiment").mkdir(parents=True)
    for folder in (ours, users):
        for seed in (1, 2):
            file = folder / "experiment" / f"in_{folder.name}.yaml"
            file.write_text(f"# @package _global_\nseed: {seed}\n")
            composed = ConfigLoader(users, ours).compose([f"+experiment={file.stem}"])
            assert composed.config.seed == seed
