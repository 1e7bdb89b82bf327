"""A run carries its code, and loads as it was trained."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cifar_lab import Classifier
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.audit import audit_labels
from tests.helpers import (
    CONVNET,
    MLP,
    TRUST,
    checkpoint_of,
    in_process,
    interrupt,
    largest_gap,
    resume,
    train,
    weights_of,
)
from tests.project import LOSS, NET, edit, enter, forget_modules

HOOKS = """
from torch import nn
from lightning.pytorch import Callback
from cifar_lab import Classifier

def one_bit(layer, inputs, output):
    output = output.clamp(0, 1)
    return output + (output.round() - output).detach()

def quantize(network):
    for layer in network.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(one_bit)

class Quantized(Classifier):
    def __init__(self, network, **kwargs):
        super().__init__(network, **kwargs)
        quantize(network)

class Watching(Classifier):
    def forward(self, images):
        return super().forward(images)

class Late(Callback):
    def on_train_start(self, trainer, module):
        quantize(module.network)
"""
DOUBLING = """
from cifar_lab import Classifier

class Doubling(Classifier):
    def forward(self, images):
        return super().forward(images) * (2 if isinstance(self.network, Net) else 1)
"""
DATASET = """
import numpy

def noise(train):
    images = numpy.random.RandomState(int(train)).randint(0, 256, (60, 32, 32, 3), numpy.uint8)
    return [(image, number % 2) for number, image in enumerate(images)]
"""
ONE_STEP = "trainer.max_steps=1"


def logits_of(model, run):
    with torch.no_grad():
        return model(torch.from_numpy(run.load_dataset().test.images)).numpy()


def loads_as_scored(run, model=None):
    found = logits_of(model or run.load_model(trust_code=True), run)
    return np.allclose(found, run.predictions.logits, atol=1e-4)


def test_only_what_was_imported_or_named_is_copied(project, original):
    Path("table.txt").write_text("small")
    run = train("run", NET, LOSS, "loss.table=table.txt", ONE_STEP)
    copied = sorted(path.name for path in (run.path / "code").rglob("*") if path.is_file())
    assert copied == ["gain.py", "idea.py", "net.py", "numbers.py", "scales.py", "table.txt"]
    assert not (original.path / "code").exists()


def test_two_versions_of_one_module_load_side_by_side_after_any_edit(project, capsys):
    first = train("first", NET)
    edit("gain.py", "0.25", "0.5")
    second = train("second", NET)
    edit("net.py", "* GAIN", "* -GAIN")
    import net as present

    models = [run.load_model(trust_code=True) for run in (first, second)]
    assert loads_as_scored(first, models[0]) and loads_as_scored(second, models[1])
    assert sys.modules["net"] is present
    module = Classifier.load_from_checkpoint("first", trust_code=True).eval()
    images = torch.randn(2, 3, 32, 32)
    assert module(images).equal(models[0].network(images))
    capsys.readouterr()
    in_process("cifar_lab.evaluate", "first", "--trust-code")
    assert f"{first.summary['test_accuracy']:.2%}" in capsys.readouterr().out
    with pytest.raises(CifarLabError, match="If you trust the run"):
        first.load_model()
    shutil.copy("first/checkpoints/last.ckpt", "alone.ckpt")
    with pytest.raises(CifarLabError, match=r"gain.py, net.py has changed .* there is no copy"):
        Classifier.load_from_checkpoint("alone.ckpt", trust_code=True)


def test_a_colleague_opens_repeats_resumes_and_builds_on_a_run(project, tmp_path, monkeypatch):
    Path("kept.csv").write_text("\n".join(map(str, range(10, 130))))
    recipe = (NET, LOSS, "data.subset=kept.csv")
    calm = weights_of(train("calm", *recipe).path)
    interrupt("stopped", *recipe)
    for name in ("calm", "stopped"):
        shutil.move(name, tmp_path / "theirs" / name)
    enter(tmp_path / "theirs", monkeypatch)
    shutil.rmtree(project)

    assert loads_as_scored(load_run("calm"))
    assert largest_gap(weights_of(resume("stopped", TRUST).path), calm) == 0
    in_process("cifar_lab.train", "--config-path", "calm", TRUST, "hydra.run.dir=again")
    assert largest_gap(weights_of("again"), calm) == 0
    assert load_run("again").identity.digest == load_run("calm").identity.digest
    tuned = train("tuned", "init_from=calm", TRUST, "data.val_size=0", "optimizer.lr=1e-9")
    shutil.rmtree("calm")
    assert largest_gap(weights_of("tuned"), calm) < 1e-6
    assert loads_as_scored(tuned)


def test_ranks_and_the_commands_work_from_the_copy(project):
    pytest.importorskip("onnxruntime")
    run = train("run", NET, LOSS, "trainer.devices=2", "trainer.max_steps=2")
    for name in ("net.py", "gain.py", "idea.py"):
        Path(name).write_text("raise SystemExit('this is not the code of the run')")
    in_process("cifar_lab.train", "--config-path", "run", TRUST, "hydra.run.dir=again")
    assert largest_gap(weights_of("again"), weights_of("run")) == 0
    in_process("cifar_lab.export", "run", "--trust-code")
    import onnxruntime

    images = run.load_dataset().test.images
    (logits,) = onnxruntime.InferenceSession("run/model.onnx").run(None, {"images": images})
    assert np.allclose(logits, run.predictions.logits, atol=1e-4)
    Image.fromarray(images[0]).save("first.png")
    in_process("cifar_lab.predict", "run", "first.png", "--trust-code", "--csv", "labels.csv")
    confidence = float(Path("labels.csv").read_text().split(",")[-1])
    assert confidence == pytest.approx(run.predictions.confidence[0], abs=1e-4)


def test_a_repeat_without_trust_takes_no_other_code_in_silence(project, capsys):
    def repeat(name, *overrides):
        in_process("cifar_lab.train", "--config-path", "run", f"hydra.run.dir={name}", *overrides)
        return load_run(name).summary["test_loss"]

    loss = train("run", *MLP, LOSS, ONE_STEP).summary["test_loss"]
    assert repeat("same") == loss
    edit("tools/numbers.py", "1.0", "-1.0")
    assert repeat("changed", "code_from=null") != loss
    for file in ("tools/numbers.py", "idea.py"):
        with pytest.raises(SystemExit):
            repeat("refused")
        assert re.search(f"{file}.* add trust_code=true", capsys.readouterr().err)
        Path("idea.py").unlink(missing_ok=True)


def test_a_module_and_its_network_are_loaded_from_one_import_of_the_copy(project):
    Path("net.py").write_text(Path("net.py").read_text() + DOUBLING)
    run = train("run", NET, "module._target_=net.Doubling", ONE_STEP)
    Path("net.py").unlink()
    assert loads_as_scored(run)


def test_an_audit_reads_the_data_with_the_runs_copy(project):
    Path("idea.py").write_text(DATASET)
    train("run", *MLP, "data._target_=idea.noise", ONE_STEP)
    Path("idea.py").unlink()
    forget_modules()
    assert "among 60 test images" in audit_labels("run", trust_code=True).heading


def test_a_file_that_is_needed_in_two_versions_is_refused(project):
    train("pre", NET, ONE_STEP)
    Path("net.py").write_text(Path("net.py").read_text() + "\nloss = nn.functional.cross_entropy")
    recipe = ("init_from=pre", TRUST, "loss._target_=net.loss", "data.val_size=0", ONE_STEP)
    with pytest.raises(CifarLabError, match=r"net.py has changed .* add code_from=null"):
        train("tuned", *recipe)
    assert train("tuned", *recipe, "code_from=null").status == "finished"


@pytest.mark.parametrize("decay", [0, 0.9])
def test_the_logits_decide_whether_the_module_is_needed(project, decay):
    Path("idea.py").write_text(HOOKS)
    recipe = (*CONVNET, f"average.decay={decay}", "trainer.max_steps=2")
    quantized = train("quantized", *recipe, "module._target_=idea.Quantized")
    watching = train("watching", *recipe, "module._target_=idea.Watching")
    assert checkpoint_of("quantized", "best")["cifar_lab"]["needs_module"]
    assert not np.allclose(quantized.predictions.logits, watching.predictions.logits, atol=1e-3)
    assert loads_as_scored(quantized) and loads_as_scored(watching, watching.load_model())


def test_a_run_that_would_load_as_another_model_says_so_and_is_not_loaded(project, capsys):
    Path("idea.py").write_text(HOOKS)
    run = train("run", *CONVNET, "trainer.callbacks.late._target_=idea.Late", ONE_STEP)
    assert "cannot use this run, as it gives other logits" in capsys.readouterr().out
    with pytest.raises(CifarLabError, match="does not load as it was trained"):
        run.load_model(trust_code=True)


def test_evaluate_fails_when_it_cannot_repeat_the_runs_own_score(project, capsys):
    train("run", NET)
    Path("net.py").unlink()
    edit("run/code/gain.py", "0.25", "-0.25")
    with pytest.raises(SystemExit):
        in_process("cifar_lab.evaluate", "run", "--trust-code")
    said = capsys.readouterr()
    assert "gain.py was edited after the run" in said.out
    assert "but the run itself scored" in said.err


def test_the_summary_has_the_users_commit_and_whether_it_was_clean(project):
    def git(*arguments):
        who = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    def recorded(name):
        train(name, NET, ONE_STEP)
        return json.loads(Path(name, "summary.json").read_text())["user_git"]

    git("init", "-q")
    git("add", "net.py")
    git("commit", "-qm", "A network")
    assert recorded("untracked") == {"commit": git("rev-parse", "HEAD"), "clean": False}
    git("add", "gain.py")
    git("commit", "-qm", "Its helper")
    assert recorded("clean") == {"commit": git("rev-parse", "HEAD"), "clean": True}
    edit("gain.py", "0.25", "0.5")
    assert not recorded("edited")["clean"]
