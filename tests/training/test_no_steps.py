"""`trainer.max_steps=0` scores the starting weights, as a finished run."""

import re
import shlex

import pytest
import torch

from cifar_lab import compose
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.checkpoints import network_weights
from tests.helpers import CONVNET, TRUST, checkpoint_of, in_process, own, resume, train

NO_STEPS = (*CONVNET, "trainer.max_steps=0")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(tmp_path_factory.mktemp("source"), *CONVNET)


def test_weights_from_elsewhere_are_scored_unchanged(source, tmp_path, capsys):
    weights = network_weights(checkpoint_of(source.path))
    old = {f"module.{k}": v for k, v in weights.items() if "num_batches" not in k}
    torch.save({"state_dict": old | {"module.aux": torch.ones(1)}}, file := tmp_path / "net.th")
    with pytest.raises(SystemExit):
        in_process("cifar_lab.evaluate", file)
    assert f"init_from={file} trainer.max_steps=0" in capsys.readouterr().err

    more = ("average.decay=0.9", "data.batch_size=500", "logger.curves=true")
    done = train(tmp_path / "run", *NO_STEPS, f"init_from={file}", *more)
    said = capsys.readouterr().out
    assert f"loaded {len(old)} of {len(weights)} tensors" in said
    assert f"{len(weights) - len(old)} counters" in said
    assert "no place in the model: aux." in said
    assert (done.status, done.summary["steps"]) == ("finished", 0)
    assert done.summary["images_per_second"] is None
    assert (done.predictions.logits == source.predictions.logits).all()
    assert done.summary["val_loss"] == source.summary["val_loss"]
    for which in ("final", "last", "best"):
        kept = done.load_model(which).network.state_dict()
        assert all(kept[key.removeprefix("module.")].equal(value) for key, value in old.items())

    in_process("cifar_lab.evaluate", done.path, "--as", "again")
    in_process("cifar_lab.report", done.path, source.path)
    assert capsys.readouterr().out.count(f"{100 * source.summary['test_accuracy']:.2f}") >= 3
    assert resume(done.path).summary == done.summary


def test_a_run_is_scored_again_without_validation_and_is_not_extended(source, tmp_path):
    top2 = own("metrics.top2", "torchmetrics.Accuracy", top_k=2)
    done = train(tmp_path, *NO_STEPS, f"init_from={source.path}", "data.val_size=0", *top2)
    assert done.summary["test_top2"] >= done.summary["test_accuracy"]
    assert done.load_model().steps == 0
    assert done.summary["test_loss"] == source.summary["test_loss"]
    with pytest.raises(CifarLabError, match=f"init_from={tmp_path}"):
        resume(tmp_path, TRUST, "trainer.max_steps=5")


def test_the_advised_command_names_a_file_whatever_its_name(tmp_path, capsys):
    torch.save({"weight": torch.ones(1)}, file := tmp_path / "it's $(my) net, ${x}.pt")
    with pytest.raises(SystemExit):
        in_process("cifar_lab.evaluate", file)
    words = shlex.split(re.search(r"python -m .*", capsys.readouterr().err)[0])
    assert compose(*words[4:]).init_from == str(file)


def test_a_head_that_would_be_random_is_refused(source, tmp_path):
    weights = network_weights(checkpoint_of(source.path))
    torch.save(dict([*weights.items()][:-2]), file := tmp_path / "body.pt")
    with pytest.raises(CifarLabError, match="would score a random one"):
        train(tmp_path / "run", *NO_STEPS, f"init_from={file}")
