"""What people who know Lightning and Hydra type."""

import os
import subprocess
import sys

import pytest

import cifar_lab
from benchmarks.differences import differences
from cifar_lab.config.loading.command import candidates
from cifar_lab.errors import CifarLabError
from tests.helpers import MLP, ROOT, TINY, command, probe, resume, train
from tests.probes import watched


def test_a_fast_dev_run_tries_every_stage_and_keeps_nothing(tmp_path, capsys):
    tried = ("trainer.fast_dev_run=2", "evaluation.batch_size=8")
    assert train(tmp_path / "run", *MLP, *tried) is None
    printed = capsys.readouterr().out
    for words in ("2 steps in", "16 of 23 validation", "on 16 images", "nothing of it is kept"):
        assert words in printed
    assert not list(tmp_path.iterdir())


def test_overfit_batches_repeats_the_same_images_until_they_are_learned(tmp_path):
    recipe = (*MLP, "trainer.overfit_batches=2", "trainer.max_epochs=25", "optimizer.lr=0.01")
    recipe += ("trainer.check_val_every_n_epoch=25", *probe("Watch", folder=tmp_path))
    done = train(tmp_path / "run", *recipe)
    images = [line["images"] for line in watched(tmp_path)]
    assert images == images[:2] * 25
    assert images[0] != images[1]
    assert done.metrics["train/epoch_accuracy"].iloc[-1] == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_max_time_saves_a_run_that_resumes(tmp_path, devices):
    recipe = (*MLP, f"trainer.devices={devices}")
    stopped = train(tmp_path / "run", *recipe, "trainer.max_time=00:00:00:00")
    assert (stopped.status, stopped.summary["steps"]) == ("interrupted", 1)
    assert "trainer.max_time has passed" in (stopped.path / "train.log").read_text()
    calm = train(tmp_path / "calm", *recipe, "trainer.max_time.hours=1")
    assert differences(resume(stopped.path).path, calm.path) == []


def test_fit_takes_a_config_whole_or_in_part(tmp_path):
    config = cifar_lab.compose(*TINY, *MLP, "optimizer=sgd", "optimizer.lr=0.01")
    whole = cifar_lab.fit(config, f"hydra.run.dir={tmp_path / 'whole'}")
    part = {"model": "resmlp", "model.width": 16, "optimizer": {"name": "sgd", "lr": 0.01}}
    part |= {"hydra": {"run": {"dir": str(tmp_path / "part")}}}
    assert cifar_lab.fit(part, *TINY, "model.depth=2").config == whole.config
    with pytest.raises(CifarLabError, match="a string of its own"):
        cifar_lab.fit(["seed=1"])


def test_fit_inside_a_users_hydra_app_leaves_that_hydra_as_it_was(tmp_path):
    (tmp_path / "app.yaml").write_text("epochs: 1\nlab:\n  trainer: {max_steps: '${epochs}'}\n")
    (tmp_path / "app.py").write_text(
        "import hydra, cifar_lab\n"
        "from hydra.core.hydra_config import HydraConfig\n"
        "@hydra.main('.', 'app', '1.2')\n"
        "def main(cfg):\n"
        f"    run = cifar_lab.fit(cfg.lab, *{(*TINY, *MLP)})\n"
        "    own = HydraConfig.get().job.name, hydra.compose('app').epochs\n"
        "    print('ended', run.summary['steps'], *own, hydra.version.getbase())\n"
        "main()\n"
    )
    done = command("app", "-m", "epochs=2,3", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    ended = [line for line in done.stdout.splitlines() if line.startswith("ended")]
    assert ended == ["ended 2 app 1 1.2", "ended 3 app 1 1.2"]


def test_info_shows_what_hydra_composed():
    done = command("cifar_lab.train", "+experiment=fast90", "--info", "defaults-tree")
    assert (done.returncode, done.stderr) == (0, "")
    assert "model: speednet" in done.stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trai", ["trainer."]),
        ("trainer.max_e", ["trainer.max_epochs="]),
        ("+exp", ["+experiment="]),
        ("+experiment=fast9", ["+experiment=fast90", "+experiment=fast94"]),
        ("-m optimizer=sgd,m", ["optimizer=sgd,muon"]),
        ("trainer.strategy=d", ["trainer.strategy=ddp", "trainer.strategy=dp"]),
        ("data.root=", []),
    ],
)
def test_completion_offers_settings_choices_and_values(line, expected):
    assert candidates(f"python -m cifar_lab.train {line}") == expected


def test_bash_completes_the_command():
    script = """
        eval "$("$PYTHON" -m cifar_lab.train -sc install=bash)"
        COMP_WORDS=("$PYTHON") COMP_LINE="python -m cifar_lab.train model=resnet1"
        COMP_POINT=${#COMP_LINE}
        $(complete -p python | grep -o '_cifar_lab[a-z_]*')
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=env, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("resnet18\n", "")
